"""A torch `DataLoader` whose workers are threads, so batches are never copied between processes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from graphmill.base.arrays import Array, as_indices
from graphmill.base.errors import InputError, quote
from graphmill.base.messages import warn
from graphmill.base.settings import MAX_THREADS
from graphmill.base.threads import ordered_map, thread_count
from graphmill.interop.arguments import next_seed
from graphmill.interop.pyg.sampling import PygSampling

# Each thread holds a batch, and this many already outrun a training step.
_DEFAULT_THREADS = 8
_PASSED_ON = "batch_size shuffle sampler batch_sampler drop_last generator pin_memory in_order"
_ABOUT_PROCESSES = "is for worker processes, and this loader's workers are threads"
_REFUSED = {
    "worker_init_fn": _ABOUT_PROCESSES,
    "multiprocessing_context": _ABOUT_PROCESSES,
    "timeout": _ABOUT_PROCESSES,
    "neighbor_sampler": "would replace graphmill's sampler",
    "collate_fn": "would replace graphmill's sampler",
    "dataset": "would replace the input nodes or edges",
    "custom_cls": "is not supported, and a transform can convert each batch",
    "pin_memory_device": "is deprecated by torch",
}

# An epoch's seed, and a batch's number in it.
Key = tuple[int, int]
# Begins a batch, from its number and its positions among the inputs.
Prepare = Callable[[tuple[int, Any]], Any]


class ThreadedLoader(DataLoader[Any]):
    """A batch is drawn, filled with attributes, and finished. Threads draw ahead, and may fill.

    Users' code runs on their own thread and in order, so that its random draws repeat too.
    """

    def __init__(self, inputs: range | Array, options: dict[str, Any]) -> None:
        check_options(options)
        passed_on = {name: options[name] for name in _PASSED_ON.split() if name in options}
        try:
            # Not by super(): a subclass may also derive from PyG's loader, to pass for one.
            DataLoader.__init__(self, inputs, collate_fn=self._collate, **passed_on)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"The batches cannot be cut: {error}.") from None
        # Set afterwards, since torch would hold them to its rules for processes.
        self.num_workers = options.get("num_workers", 0)
        self.prefetch_factor = options.get("prefetch_factor")
        vars(self)["persistent_workers"] = options.get("persistent_workers", False)
        self._inputs = inputs
        self._has_default_sampler = options.get("sampler") is options.get("batch_sampler") is None

    def _draw(self, inputs: Array, key: Key) -> Any:
        raise NotImplementedError

    def _fill(self, drawn: Any, threads: int) -> Any:
        return drawn

    def _can_fill_ahead(self) -> bool:
        return True

    def _finish(self, batch: Any) -> Any:
        return batch

    def _collate(self, inputs: Any) -> Any:
        drawn = self._draw(inputs, (next_seed(self.generator), 0))
        return self._finish(self._fill(drawn, self._thread_count()))

    def _thread_count(self) -> int:
        return self.num_workers or min(thread_count(None), _DEFAULT_THREADS)

    def _positions(self) -> Iterable[Any]:
        """Torch's own samplers count out each input in Python, which costs as much as drawing."""
        if not self._has_default_sampler:
            return self._index_sampler
        count, size, generator = len(self._inputs), self.batch_size or 1, self.generator
        if isinstance(self.sampler, RandomSampler):
            if generator is None:  # seeded as that sampler's is, so a seed gives PyG's order
                seed = torch.empty((), dtype=torch.int64, device="cpu").random_()
                generator = torch.Generator().manual_seed(int(seed))
            order = torch.randperm(count, generator=generator, device="cpu").numpy()
        else:
            order = np.arange(count)
        return (order[at * size : (at + 1) * size] for at in range(DataLoader.__len__(self)))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Without workers, PyG shows what was written to the attributes up to the last step. So
        then only the drawing runs ahead, and attributes are gathered when their batch is taken."""
        seed, threads, inputs = next_seed(self.generator), self._thread_count(), self._inputs
        fill_ahead = self.num_workers > 0 and self._can_fill_ahead()
        pin = self.pin_memory and torch.accelerator.is_available()
        if self.pin_memory and not pin:
            warn("pin_memory=True has no effect, as torch finds no accelerator.")

        def prepare(numbered: tuple[int, Any]) -> Any:
            positions = as_indices(numbered[1], len(inputs), "The sampler's batch", "inputs")
            chosen = positions if isinstance(inputs, range) else inputs[positions]
            drawn = self._draw(chosen, (seed, numbered[0]))
            return self._fill(drawn, 1) if fill_ahead else drawn

        def finish(prepared: Any) -> Any:
            batch = self._finish(prepared if fill_ahead else self._fill(prepared, threads))
            return torch.utils.data._utils.pin_memory.pin_memory(batch) if pin else batch

        return self._epoch(prepare, finish)

    def _epoch(self, prepare: Prepare, finish: Callable[[Any], Any]) -> Iterator[Any]:
        threads = self._thread_count()
        ahead = self.prefetch_factor and self.prefetch_factor * threads
        return map(finish, ordered_map(prepare, enumerate(self._positions()), threads, ahead))


def check_options(options: dict[str, Any]) -> None:
    """Refuses what this loader cannot honour, before the graph is built."""
    for name, value in options.items():
        if name in _REFUSED:
            # Lightning makes a loader again from the attributes of the first.
            ours = isinstance(getattr(value, "__self__", None), ThreadedLoader)
            ours = ours or isinstance(value, PygSampling | range | np.ndarray)
            if not (ours or value in (None, 0, "")):
                raise InputError(f"{name} {_REFUSED[name]}. Leave it out.")
        elif name in ("num_workers", "prefetch_factor"):
            least = int(name == "prefetch_factor")
            if not (least and value is None) and value not in range(least, MAX_THREADS + 1):
                raise InputError(
                    f"{name} is {quote(value)}, but must be from {least} to {MAX_THREADS:,}."
                )
        elif name not in (*_PASSED_ON.split(), "persistent_workers"):
            raise InputError(f"{quote(name)} is not an argument of this loader. Leave it out.")
    if options.get("batch_size", 1) is None:
        raise InputError("batch_size=None is not supported. Give a size, or a batch_sampler alone.")


def overrides(instance: Any, ours: type, *methods: str) -> bool:
    """Whether a user's subclass, or the instance itself, has replaced one of these methods."""
    return any(
        getattr(getattr(instance, name), "__func__", None) is not getattr(ours, name)
        for name in methods
    )
