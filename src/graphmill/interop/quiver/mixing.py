"""Work stealing between a GPU and CPU threads, over one list of tasks, with results in order."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graphmill.base.threads import ordered_map

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass
class _Ticket:
    task: Any
    # Whoever acquires this does the task.
    claim: threading.Lock = field(default_factory=threading.Lock)
    result: Any = None


def mixed_map(
    on_thread: Callable[[Task], Result],
    on_gpu: Callable[[list[Task]], list[Result]],
    tasks: Iterator[Task],
    threads: int,
    bulk: int,
) -> Iterator[Result]:
    """The threads take tasks one by one, in the background. Whenever the next result is not ready,
    the caller does not wait, but gives the GPU up to `bulk` tasks that nobody has begun."""
    if not threads:
        while some := list(itertools.islice(tasks, bulk)):
            yield from on_gpu(some)
        return
    waiting: deque[_Ticket] = deque()

    def issued() -> Iterator[_Ticket]:
        for task in tasks:
            waiting.append(_Ticket(task))
            yield waiting[-1]

    def work(ticket: _Ticket) -> None:
        if ticket.claim.acquire(blocking=False):
            ticket.result = on_thread(ticket.task)

    # The first ticket is blank: taking it starts the threads and fills `waiting`.
    blank = _Ticket(None)
    blank.claim.acquire()
    done = ordered_map(work, itertools.chain([blank], issued()), threads, 2 * (threads + bulk))
    try:
        next(done)
        while waiting:
            if waiting[0].result is None:
                free = (ticket for ticket in waiting if ticket.claim.acquire(blocking=False))
                if taken := list(itertools.islice(free, bulk)):
                    results = on_gpu([ticket.task for ticket in taken])
                    for ticket, result in zip(taken, results, strict=True):
                        ticket.result = result
            next(done)
            yield waiting.popleft().result
    finally:
        done.close()
