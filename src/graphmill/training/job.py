"""What a trainer hands to the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.threads import parallel_map, spans
from graphmill.store import Stored, Writer
from graphmill.training.model import History


@dataclass(frozen=True)
class ChunkResult:
    """What one chunk did."""

    samples: int
    # A sum over `scored` of the samples; a kernel may score only some, to save time.
    loss: float
    scored: int
    # Time by phase, in any one unit. The loop scales them to the time that passed.
    phases: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, sums: Any, phases: dict[str, float] | None = None) -> Self:
        """From the three sums as floats, as kernels and collectives give them."""
        return cls(int(sums[0]), float(sums[1]), int(sums[2]), phases or {})


class Job(ABC):
    """One trainer at work on one data set.

    An epoch is a run of numbered chunks. Their contents must not depend on the thread count, and
    each should take milliseconds: the loop asks for as many as fill a fraction of a second.
    """

    # None when only reading the data will tell.
    chunks_per_epoch: int | None
    # If chunks mean something else on another number of ranks, such a resume begins its epoch anew.
    chunks_depend_on_ranks: bool = False
    # The loop asks for a multiple of this many chunks for each thread.
    chunks_at_once: int = 1
    # Tells this data from other data. A checkpoint with another fingerprint is refused.
    fingerprint: str
    # A mean loss beyond this means that training has blown up, although the values are finite.
    loss_limit: float = np.inf
    # Early stopping: after `patience` epochs in which the score named `watched` has not improved,
    # the loop stops. Either way it ends by restoring `arrays()` from the best epoch.
    watched: str | None = None
    watched_rises: bool = False
    patience: int = 0

    @abstractmethod
    def train(self, epoch: int, chunks: range) -> Iterable[ChunkResult]:
        """Trains the chunks, and gives one result each, in order. Giving fewer ends the epoch.

        In a group, all ranks are asked for the same chunks and must give as many results, each of
        their own share of the work: the loop adds them up.
        """

    def score(self, epoch: int, loss: float) -> dict[str, float]:
        """Called as an epoch ends, with its mean loss. Gives further entries for the history,
        which must be the same on all ranks."""
        return {}

    def arrays(self) -> dict[str, Array]:
        """Everything that training changes. For other state, override `save`, `restore` and
        `is_finite`."""
        return {}

    def save(self, writer: Writer) -> None:
        self.write_arrays(writer, self.arrays(), "")

    def restore(self, stored: Stored) -> None:
        self.read_arrays(stored, self.arrays(), "")

    def has_data_of(self, stored: Stored, history: History) -> bool:
        """Whether a checkpoint with our fingerprint is of this data, where the fingerprint cannot
        cover it all. All ranks must give the same answer."""
        return True

    def has_order_of(self, stored: Stored) -> bool:
        """Whether a checkpoint's chunks are ours. If not, its unfinished epoch begins anew."""
        return True

    def has_converged(self, history: History) -> bool:
        """Whether to stop although `patience` is not used up."""
        return False

    def saved_bytes(self) -> tuple[int, int]:
        """About how much this rank would write now for a checkpoint, and for the model."""
        size = sum(array.nbytes for array in self.arrays().values())
        return size * (2 if self.watched else 1), size

    def is_finite(self, threads: int | None) -> bool:
        flat = [array.reshape(-1) for array in self.arrays().values()]
        blocks = [array[start:stop] for array in flat for start, stop in spans(len(array), 1 << 20)]
        return all(parallel_map(lambda block: np.isfinite(block).all(), blocks, threads))

    def write_arrays(self, writer: Writer, arrays: dict[str, Array], prefix: str) -> None:
        """Saves `arrays()`, or a copy of them. Where ranks hold shares, override this pair."""
        for name, array in arrays.items():
            writer.array(prefix + name, array)

    def read_arrays(self, stored: Stored, arrays: dict[str, Array], prefix: str) -> None:
        """Fills `arrays` from a save made by any number of ranks."""
        for name, array in arrays.items():
            array[...] = stored.array(prefix + name, array.dtype, array.shape)
