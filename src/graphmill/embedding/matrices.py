"""The matrices under training: their layout, their start, and the Embedding that they become."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, aligned_zeros, check_fits, padded_width
from graphmill.base.errors import InputError, option
from graphmill.base.messages import log
from graphmill.base.streams import stream
from graphmill.base.threads import parallel_map, spans
from graphmill.embedding.embedding import KIND, Embedding
from graphmill.io import store
from graphmill.io.ids import IdMap
from graphmill.kernels import cpu

_FLOATS_PER_TASK = 1 << 20


@dataclass(frozen=True)
class Part:
    """Columns of the vectors that are trained on their own. Only joined LINE has two parts."""

    dim: int
    # False where vectors are scored against one another, as in first-order LINE.
    has_context: bool = True
    # The length that contexts start with. From zero, both matrices stay tiny for much of a
    # short run. Random contexts get it going and, unlike large inputs, leave the result no noise.
    context_length: float = 0.0


class Matrices:
    """`inputs` holds the parts side by side, each padded to whole cache lines.

    Joined parts end up with unit length. Their former lengths are kept as the last columns of the
    model's context, so that a warm start can undo that.
    """

    def __init__(self, rows: int, parts: list[Part], seed: int, threads: int | None) -> None:
        self.parts, self._threads = parts, threads
        self._starts = np.cumsum([0, *(padded_width(part.dim) for part in parts)]).tolist()
        self._dim, self._joined = sum(part.dim for part in parts), len(parts) > 1
        self._context_dim = sum(part.dim for part in parts if part.has_context)
        self._kept_columns = self._context_dim + len(parts) * self._joined
        widths = (self._starts[-1], padded_width(self._kept_columns))
        check_fits(4 * rows * sum(widths), f"{rows:,} vectors", f"Lower {option('dim')}.")
        self.inputs, self.contexts = (aligned_zeros((rows, width)) for width in widths)
        self._blocks = [slice(*span) for span in spans(rows, _FLOATS_PER_TASK // widths[0] + 1)]

        def draw(block: slice) -> None:
            for number, part in enumerate(parts):
                key, reach = stream(seed, "vectors", number), 0.5 / part.dim
                columns = self.inputs[:, self._starts[number] :]
                cpu.random.fill_uniform(
                    key, columns, block.start, block.stop, part.dim, -reach, reach
                )

                if part.context_length:
                    key, reach = (
                        stream(seed, "contexts"),
                        part.context_length * (3 / part.dim) ** 0.5,
                    )
                    cpu.random.fill_uniform(
                        key, self.contexts, block.start, block.stop, part.dim, -reach, reach
                    )

        parallel_map(draw, self._blocks, threads)

    def _columns(self, number: int) -> slice:
        return slice(self._starts[number], self._starts[number] + self.parts[number].dim)

    def for_kernel(self, number: int) -> tuple[Array, Array, tuple[int, int], int]:
        """One part's flat inputs and outputs, their strides, and its width."""
        part, inputs = self.parts[number], self.inputs.reshape(-1)[self._starts[number] :]
        outputs = self.contexts.reshape(-1) if part.has_context else inputs
        strides = (
            self.inputs.shape[1],
            (self.contexts if part.has_context else self.inputs).shape[1],
        )
        return inputs, outputs, strides, padded_width(part.dim)

    def start_from(self, older: Embedding, id_map: IdMap) -> None:
        """Copies the rows of the ids that `older` knows."""
        found = _rows_in(older._id_map, id_map)
        matched = int((found >= 0).sum())
        if not matched:
            raise InputError(
                f"The model given as {option('init')} has none of these ids. Leave it out."
            )
        context = older._context
        if context is not None and context.shape[1] != self._kept_columns:
            context = None  # another method's
        ends = np.cumsum([part.dim for part in self.parts])[:-1]

        def copy(block: slice) -> None:
            rows = block.start + np.flatnonzero(found[block] >= 0)
            vectors = older.vectors[found[rows]]
            kept = None if context is None else context[found[rows]]
            if not all(each is None or np.isfinite(each).all() for each in (vectors, kept)):
                raise InputError(f"The model given as {option('init')} holds NaN or infinity.")
            for number, columns in enumerate(np.split(vectors, ends, axis=1)):
                if self._joined and kept is not None:
                    columns = columns * kept[:, self._context_dim + number, None]
                self.inputs[rows, self._columns(number)] = columns
            if kept is not None:
                self.contexts[rows, : self._context_dim] = kept[:, : self._context_dim]

        parallel_map(copy, self._blocks, self._threads)
        log.info(
            f"{matched:,} vectors start from the older model, and {len(found) - matched:,} anew."
        )
        if left := len(older) - matched:
            log.warning(f"{left:,} ids of the older model are not in this data, and are left out.")

    def finish(self) -> tuple[Array, Array | None]:
        """The vectors and the context. Both take over the matrices' memory, which ends training."""

        def normalize(block: slice) -> None:
            for number in range(len(self.parts)):
                columns = self.inputs[block, self._columns(number)]
                lengths = np.linalg.norm(columns, axis=1)
                self.contexts[block, self._context_dim + number] = lengths
                columns /= np.where(lengths > 0, lengths, 1)[:, None]

        parallel_map(normalize, self._blocks if self._joined else [], self._threads)
        vectors = self._packed(self.inputs, [self._columns(n) for n in range(len(self.parts))])
        kept = slice(0, self._kept_columns)
        return vectors, self._packed(self.contexts, [kept]) if self._kept_columns else None

    def _packed(self, matrix: Array, columns: list[slice]) -> Array:
        """Those columns as a contiguous matrix, moved to the front of `matrix`."""
        width = sum(each.stop - each.start for each in columns)
        packed = matrix.reshape(-1)[: len(matrix) * width].reshape(-1, width)
        for block in self._blocks if width < matrix.shape[1] else ():
            packed[block] = np.hstack([matrix[block, each] for each in columns])
        return packed


def older_model(init: Any, dim: int) -> Embedding | None:
    """`init` as an Embedding: it may also be a saved model's folder, or a file of vectors."""
    if isinstance(init, str | os.PathLike):
        if os.path.isfile(init):  # noqa: PTH113
            from graphmill.embedding.formats import read_vectors

            init = read_vectors(init)
        else:
            init = Embedding._load(store.open_store(init, KIND))
    if init is not None and not isinstance(init, Embedding):
        raise InputError(f"init is a {type(init).__name__}, but must be an Embedding or its path.")
    if init is not None and init.dim != dim:
        raise InputError(
            f"The model given as {option('init')} has vectors of length {init.dim}, not {dim}. "
            f"Pass {option('dim', init.dim)}."
        )
    return init


def _rows_in(older: IdMap, newer: IdMap) -> Array:
    """For each newer id, its row among the older ones of the same node type, or -1."""
    if set(older.spaces) != set(newer.spaces) and max(len(older.spaces), len(newer.spaces)) > 1:
        raise InputError(
            f"The model given as {option('init')} has other node types than this data, so their "
            f"ids cannot be matched. Read both graphs with the same {option('bipartite')}."
        )
    ids, spaces = newer.to_arrow(), list(newer.spaces) if len(newer.spaces) > 1 else [None]
    return np.concatenate([older.find(ids[slice(*newer.bounds(each))], each) for each in spaces])
