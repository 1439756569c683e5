"""What a measurement yields, and how it is timed."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The exit status of a step that found none.
NO_GPU = 77


@dataclass(frozen=True)
class Figure:
    title: str
    unit: str
    work: float
    seconds: float
    # The rate to tune toward on an H100, in units a second.
    aim: float | None = None
    # The rate at which the fewest bytes that the work must move would use all the bandwidth.
    limit: float | None = None
    holds = True

    @property
    def is_headline(self) -> bool:
        return self.aim is not None

    def __str__(self) -> str:
        rate = self.work / self.seconds
        aim = f"  {rate / self.aim:.2f} of the aim" if self.aim else ""
        limit = f"  {rate / self.limit:.2f} of the limit" if self.limit else ""
        return f"{self.title:<48}{rate / 1e6:>14,.2f}M {self.unit}/s{aim}{limit}"


@dataclass(frozen=True)
class Finding:
    """A result that is no rate. One that does not hold fails its step, which still goes on."""

    title: str
    values: dict[str, Any]
    holds: bool = True

    @property
    def is_headline(self) -> bool:
        return not self.holds

    def __str__(self) -> str:
        shown = (
            f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in self.values.items()
        )
        return f"{self.title:<48}{', '.join(shown)}{'' if self.holds else '  WRONG'}"


def timed(gpu: Any, work: Callable[[], object], rounds: int = 3) -> float:
    """Median seconds of `work` until the GPU is idle, after one run that compiles and warms."""
    seconds = []
    for _ in range(rounds + 1):
        gpu.synchronize()
        start = time.perf_counter()
        work()
        gpu.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


@functools.cache
def bandwidth(gpu: Any, small: bool) -> float:
    """Bytes read and written a second, by a copy far larger than the GPU's cache."""
    source = gpu.empty(1 << (10 if small else 28), "float32").uniform_()
    target = gpu.empty(len(source), "float32")
    return 2 * source.nbytes / timed(gpu, lambda: target.copy_(source), 9)
