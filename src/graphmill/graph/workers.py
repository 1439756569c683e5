"""Seeds for draws made in a torch DataLoader's worker.

Each worker gets a copy of its dataset, and by default a new one for every epoch, so a count of
calls alone would give all of them the same draws, every time.
"""

import sys
from typing import NamedTuple

from graphmill.base.shared_memory import Lock


class WorkerSeeds(NamedTuple):
    """What to put before a default key or epoch. Outside a worker, nothing."""

    # For what a loader's workers must agree on, such as the shuffle that they share out.
    shared: tuple[int, ...] = ()
    own: tuple[int, ...] = ()


def worker_seeds() -> WorkerSeeds:
    """From the seed that torch gave this worker, which is the loader's plus the worker's number."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_worker_info is None or (worker := get_worker_info()) is None:
        return WorkerSeeds()
    return WorkerSeeds((worker.seed - worker.id,), (worker.seed,))


class Counter:
    """Numbers the calls that give no key or epoch. A persistent worker's seed stays the same, so
    this is what makes its epochs differ."""

    def __init__(self) -> None:
        self._next, self._lock = 0, Lock()

    def take(self) -> int:
        with self._lock:
            self._next += 1
            return self._next - 1

    def key(self) -> tuple[int, ...]:
        return (*worker_seeds().own, self.take())

    def epoch(self, given: int | None) -> tuple[int, WorkerSeeds]:
        return (self.take(), worker_seeds()) if given is None else (given, WorkerSeeds())
