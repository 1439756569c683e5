"""Collective calls over a torch process group: all-reduce, all-to-all, all-gather, and agreement.

Every call takes NumPy arrays or torch tensors and gives back the same kind. Only numbers and JSON
cross the network, never a pickle. All ranks must make the same calls in the same order, from the
thread that also runs DDP's. With one rank, each is a plain local call.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote, require
from graphmill.distributed import failures

Counts = Sequence[int] | Array
Item = TypeVar("Item")


class Collectives:
    rank, size, bytes_sent = 0, 1, 0
    timeout: float = 0

    def __init__(self, process_group: Any, timeout: float) -> None:
        self.process_group, self.timeout = process_group, timeout
        if process_group is None:
            return
        self._torch = require("torch", "torch")
        self._dist = self._torch.distributed
        if not isinstance(process_group, self._dist.ProcessGroup):
            raise InputError(f"group is {quote(process_group)}, but must be a process group.")
        self.rank, self.size = process_group.rank(), process_group.size()
        backends = str(self._dist.get_backend_config(process_group)).split(",")
        # The device types whose tensors the backends can send.
        self._carried = {each.partition(":")[0] for each in backends if each != "cuda:gloo"}

    # Moving between the caller's arrays and tensors that the backend can carry.

    def _wire(self, values: Any) -> Any:
        torch = self._torch
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(values if values.flags.writeable else values.copy())
        if values.device.type not in self._carried:
            return values.to("cpu" if "cpu" in self._carried else "cuda")
        return values

    def _wire_bytes(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return self._wire(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        return self._wire(values.contiguous().reshape(-1).view(self._torch.uint8))

    def _copy_back(self, wire: Any, out: Any) -> None:
        if not wire.numel():
            return
        if isinstance(out, np.ndarray):
            out = self._torch.from_numpy(out.reshape(-1).view(np.uint8))
        if wire.data_ptr() != out.data_ptr():
            out.view(-1).view(wire.dtype).copy_(wire.reshape(-1))

    def _started(self, start: Callable[[], Any], wire: Any, out: Any) -> Callable[[], Any]:
        with failures.explained(self):
            works = start()

        def wait() -> Any:
            with failures.explained(self):
                for work in works if isinstance(works, list) else [works]:
                    # NCCL orders the stream instead of blocking, and has its own watchdog.
                    work.wait() if wire.is_cuda else work.wait(timedelta(seconds=self.timeout))
            self._copy_back(wire, out)
            return out

        return wait

    # Collective calls. Each `start_...` returns a function that waits and gives the result.

    def start_all_reduce(
        self, values: Any, how: Literal["sum", "min", "max"] = "sum"
    ) -> Callable[[], Any]:
        """Reduces a contiguous, writable array in place. Every rank gets the same bits."""
        if self.size == 1:
            return lambda: values
        wire, operation = self._wire(values), getattr(self._dist.ReduceOp, how.upper())
        self.bytes_sent += 2 * values.nbytes * (self.size - 1) // self.size
        options = {"group": self.process_group, "async_op": True}
        return self._started(
            lambda: self._dist.all_reduce(wire, operation, **options), wire, values
        )

    def all_reduce(self, values: Any, how: Literal["sum", "min", "max"] = "sum") -> Array:
        """The reduction of a few numbers, as a new array."""
        given = np.array(values, ndmin=1)
        given = given.astype(np.float64 if given.dtype.kind == "f" else np.int64)
        return self.start_all_reduce(given, how)().reshape(np.shape(values))

    def total(self, count: int) -> int:
        return int(self.all_reduce(count)) if self.size > 1 else int(count)

    def kth_smallest(self, values: Array, k: int) -> int:
        """Among all ranks' unsigned integers, counting from 1. A radix select on all-reduced
        histograms, so that no values travel."""
        if self.size == 1:
            return int(np.partition(values, k - 1)[k - 1])
        found = 0
        for shift in range(8 * values.itemsize - 8, -8, -8):
            digits = (values >> shift).astype(np.uint8)
            below = np.cumsum(self.all_reduce(np.bincount(digits, minlength=256)))
            digit = int(np.searchsorted(below, k))
            k -= int(below[digit - 1]) if digit else 0
            found, values = found << 8 | digit, values[digits == digit]
        return found

    def pad_to_longest(self, items: Iterable[Item], filler: Item) -> Iterator[Item]:
        """This rank's items, then `filler` for as long as any rank has more."""
        remaining = iter(items)
        while True:
            with self.raise_on_all():
                item = next(remaining, None)
            if not self.total(item is not None):
                return
            yield filler if item is None else item

    def exchange_counts(self, counts: Counts) -> Array:
        ones = [1] * self.size
        return self.all_to_all(np.array(counts, np.int64), ones, ones)

    def start_all_to_all(
        self, rows: Any, counts: Counts, received: Counts, out: Any = None
    ) -> Callable[[], Any]:
        """Sends the first counts[0] rows to rank 0, and so on; gives the rows received, by rank."""
        if self.size == 1 and out is None:
            return lambda: rows
        out = empty_rows(rows, int(sum(received))) if out is None else out
        if self.size == 1:
            out[...] = rows
            return lambda: out
        width = int(np.prod(rows.shape[1:])) * rows.dtype.itemsize
        sending, arriving = ([int(count) * width for count in each] for each in (counts, received))
        sent, wire = self._wire_bytes(rows), self._wire_bytes(out)
        self.bytes_sent += sum(sending) - sending[self.rank]
        options = {"group": self.process_group, "async_op": True}
        return self._started(
            lambda: self._dist.all_to_all_single(wire, sent, arriving, sending, **options),
            wire,
            out,
        )

    def all_to_all(self, rows: Any, counts: Counts, received: Counts) -> Any:
        return self.start_all_to_all(rows, counts, received)()

    def start_send_recv(self, rows: Any, to: int, out: Any, source: int) -> Callable[[], Any]:
        """Sends `rows` to one rank while filling `out` from one. All ranks take part."""
        counts, received = np.zeros((2, self.size), np.int64)
        counts[to], received[source] = len(rows), len(out)
        return self.start_all_to_all(rows, counts, received, out)

    def all_gather(self, rows: Any) -> tuple[Any, Array]:
        """Every rank's rows joined in rank order, on every rank, and how many each gave."""
        if self.size == 1:
            return rows, np.array([len(rows)])
        counts = self.exchange_counts([len(rows)] * self.size)
        out, ends = empty_rows(rows, int(counts.sum())), np.cumsum(counts)
        out[ends[self.rank] - len(rows) : ends[self.rank]] = rows
        waits = []
        for step in range(1, self.size):
            source = (self.rank - step) % self.size
            part = out[ends[source] - counts[source] : ends[source]]
            waits.append(self.start_send_recv(rows, (self.rank + step) % self.size, part, source))
        for wait in waits:
            wait()
        return out, counts

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, by rank, on every rank."""
        text = json.dumps(value, default=lambda each: each.tolist()).encode()
        joined, counts = self.all_gather(np.frombuffer(text, np.uint8))
        return [json.loads(part.tobytes()) for part in np.split(joined, np.cumsum(counts)[:-1])]

    def check_same(self, values: dict[str, Any], remedy: str = "Give every rank the same.") -> None:
        """Raises on all ranks unless all have the same values, which are named as settings."""
        first, *others = self.all_gather_json(values)
        for rank, other in enumerate(others, 1):
            for name in [*first, *other]:
                if first.get(name) != other.get(name):
                    raise InputError(
                        f"The ranks disagree: {name} is {quote(first.get(name))} on rank 0, "
                        f"but {quote(other.get(name))} on rank {rank}. {remedy}"
                    )

    @contextlib.contextmanager
    def raise_on_all(self) -> Iterator[None]:
        """Wraps local work, with no collective call in it: if one rank fails, all raise."""
        try:
            yield
        except Exception as error:
            if self.size > 1:
                self.all_reduce(1)
                self.all_gather_json(failures.described(error))
            raise
        if self.size > 1 and self.all_reduce(0):
            reports = enumerate(self.all_gather_json(None))
            raise failures.raised_by(*next(each for each in reports if each[1]))


def empty_rows(like: Any, count: int) -> Any:
    """So many rows like those of an array, or of a tensor."""
    shape = (count, *like.shape[1:])
    return np.empty(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_empty(shape)
