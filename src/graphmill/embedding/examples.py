"""Examples for negative sampling, and the interface of their sources: walks, edges or text."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array, padded_width
from graphmill.graph.csr import CSR
from graphmill.ids.id_map import IdMap
from graphmill.kernels import cpu


@dataclass(frozen=True)
class Examples:
    """Example i has the inputs `tokens[first:stop]`, without the centre, where `spans[i]` is
    (first, centre, stop). Its positive output is `targets[i, 0]`, and the negatives follow."""

    tokens: Array
    spans: Array
    targets: Array
    negatives: int
    # How far each way an input can lie from its centre; None for pairs, which have one input each.
    window: int | None
    # How many of an example's outputs to expect to be the most frequent row.
    repeats: float
    # CBOW trains the mean of the inputs, and skip-gram each of them.
    cbow: bool = False

    @property
    def lead(self) -> int:
        """The prefetch distance, in tokens past a centre."""
        return (self.window or 1) + 2


class ExampleSource(ABC):
    """Data as numbered chunks of examples. A chunk is a pure function of its RNG key and number."""

    id_map: IdMap
    fingerprint: str
    chunks: int
    # Rows in the order that exports should list them, if not by id.
    order: Array | None = None
    # A sample of the edges that examples come from, as pair keys.
    edges: Array | None = None
    # The graph that is walked; None for text.
    graph: CSR | None = None
    # How much data there is, in "edges" or "words", and which rows occur in it.
    unit: str
    size: int
    occurs: Array

    @abstractmethod
    def examples(self, key: np.uint64, chunk: int, count: int = 1) -> Examples:
        """The examples of `count` chunks from this one on."""

    def close(self) -> None:  # noqa: B027
        """Frees what is held outside memory."""


def slots_for(negatives: int) -> int:
    """The outputs of one example, padded to the groups that kernels train at once."""
    group = cpu.negative_sampling.GROUP
    return -(-(1 + negatives) // group) * group


def chunk_size(total: int, dim: int, negatives: int, inputs: int) -> int:
    """How many of `total` examples, with about `inputs` inputs each, make up a chunk.

    That is some tens of milliseconds of work, or less if small data would be left with few chunks.
    """
    products = padded_width(dim) * slots_for(negatives) * (inputs + 3)
    return max(1, min(350_000_000 // products, 1 << 16, max(total // 128, 2048)))
