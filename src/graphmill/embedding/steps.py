"""Trains whole rows on examples, in host memory or on a GPU."""

import numpy as np

from graphmill.base.arrays import aligned_zeros
from graphmill.embedding.examples import Examples
from graphmill.embedding.matrices import Operands
from graphmill.kernels import cpu
from graphmill.kernels.cuda.device import CudaDevice, Tensor

# The pairs trained, a sum of losses, and the pairs in that sum.
Sums = tuple[int, float, int]

# The inputs of a window all push on its outputs at once. Where those steps could add up to more
# than this they overshoot, as on tiny graphs or at high rates, so the window is trained in pieces.
_LARGEST_STEP = 0.7
_LONGEST_PIECE = 20
# A warp holds about seven rows. With fewer to go round, warps overwrite most of one another's work.
_ROWS_PER_WARP = 32


def step(
    matrices: Operands, examples: Examples, rates: tuple[float, float], averaged: bool
) -> Sums:
    width, slots = matrices.width, examples.targets.shape[1]
    given = (matrices.inputs, matrices.outputs, matrices.strides, width)
    data = (examples.tokens, examples.spans, examples.targets, examples.lead, rates)
    if averaged or examples.window is None:
        return cpu.one_input.train(*given, *data, averaged, aligned_zeros(2 * width + slots + 16))
    at_once = int(max(1, min(_LONGEST_PIECE, _LARGEST_STEP / rates[0] / (1 + examples.repeats))))
    groups = slots // cpu.negative_sampling.GROUP
    gains = aligned_zeros((groups, (at_once + 1) * cpu.skip_gram.HALF))
    return cpu.skip_gram.train(*given, *data, np.empty(at_once + 1, np.int64), gains)


def step_on_gpu(
    gpu: CudaDevice,
    matrices: Operands,
    examples: Examples,
    rate: float,
    averaged: bool,
    sums: Tensor,
) -> None:
    """Adds to `sums`, three float64 on the GPU, and does not wait."""
    (count, slots), used = examples.targets.shape, 1 + examples.negatives
    rows = len(matrices.outputs) // matrices.strides[1]
    warps = max(1, min(count, rows // _ROWS_PER_WARP, gpu.description.resident_threads // 32))
    constants = {"NODE": examples.tokens.dtype, "WIDTH": matrices.width, "GROUP": min(used, 6)}
    gpu.kernels("skip_gram", **constants).train(
        matrices.inputs,
        matrices.outputs,
        *matrices.strides,
        examples.tokens,
        examples.spans,
        examples.targets,
        count,
        slots,
        used,
        averaged,
        rate,
        warps,
        sums,
        threads=32 * warps,
        block=64,
    )
