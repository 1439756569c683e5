"""What a GPU benchmark yields, and how it is timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Figure:
    title: str
    unit: str
    work: float
    seconds: float
    # The rate to tune toward on an H100, in units a second.
    aim: float | None = None

    def __str__(self) -> str:
        rate = self.work / self.seconds
        aim = f"  {rate / self.aim:.2f} of the aim, {self.aim / 1e6:,.0f}M" if self.aim else ""
        return f"  {self.title:<52}{rate / 1e6:>12,.1f}M {self.unit}/s  {self.seconds:.3f} s{aim}"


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
