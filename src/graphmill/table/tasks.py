"""Cuts a batch into tasks for threads, and picks the kernels for a width."""

from collections.abc import Callable
from typing import TypeVar

from graphmill.base.threads import parallel_map, spans, thread_count

Result = TypeVar("Result")

# Fewer keys than this are not worth waking a thread for; more than this outgrow its cache.
_LEAST_TASK, _MOST_TASK = 1 << 13, 1 << 16


def fixed_width(dim: int) -> int:
    """The usual widths get kernels of their own; the rest share those for 0."""
    return dim if dim in (16, 32, 64, 128) else 0


def task_count(keys: int, threads: int | None) -> int:
    if keys < 2 * _LEAST_TASK:
        return 1
    return max(min(thread_count(threads), keys // _LEAST_TASK), keys // _MOST_TASK)


def in_parallel(
    function: Callable[[slice], Result], count: int, threads: int | None
) -> list[Result]:
    """Calls `function` on slices that cover 0..count."""
    tasks = task_count(count, threads)
    if tasks == 1:
        return [function(slice(0, count))]
    return parallel_map(
        function, [slice(*span) for span in spans(count, -(-count // tasks))], threads
    )
