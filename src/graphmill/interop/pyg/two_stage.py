"""A torch `DataLoader` that draws batches ahead on threads, and finishes them on the caller's."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from graphmill.base.arrays import Array, as_indices
from graphmill.base.errors import InputError
from graphmill.base.messages import warn
from graphmill.base.threads import ordered_map, thread_count
from graphmill.interop.arguments import next_seed
from graphmill.interop.pyg.threaded import check_options

# Each thread holds a batch, and this many already outrun a training step.
_DEFAULT_THREADS = 8
_ABOUT_WORKERS = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False}

# An epoch's seed, and a batch's number in it.
Key = tuple[int, int]


class TwoStageLoader(DataLoader[Any]):
    """A batch is drawn, filled with attributes, and finished. Only `_finish` may run users' code,
    since it alone runs on their thread and in order."""

    def __init__(self, inputs: Sized, options: dict[str, Any]) -> None:
        # Lightning makes a loader again from the attributes of the first, these among them.
        options = {k: v for k, v in options.items() if k not in ("dataset", "collate_fn")}
        check_options(options)
        # Set afterwards, since torch would hold them to its rules for processes.
        workers = {name: options.pop(name, default) for name, default in _ABOUT_WORKERS.items()}
        try:
            super().__init__(inputs, collate_fn=self._collate, **options)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"The batches cannot be cut: {error}.") from None
        vars(self).update(workers)
        self._cuts_itself = options.get("sampler") is options.get("batch_sampler") is None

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
        if not self._cuts_itself:
            return self._index_sampler
        order, size = np.arange(len(self.dataset)), self.batch_size or 1  # type: ignore[arg-type]
        if isinstance(self.sampler, RandomSampler):
            order = torch.randperm(len(order), generator=self.generator, device="cpu").numpy()
        return (order[number * size : (number + 1) * size] for number in range(len(self)))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        seed, threads, inputs = next_seed(self.generator), self._thread_count(), self.dataset
        # Without workers, PyG shows what was written to the attributes up to the last step.
        fill_ahead = self.num_workers > 0 and self._can_fill_ahead()
        pin = self.pin_memory and torch.accelerator.is_available()
        if self.pin_memory and not pin:
            warn("pin_memory=True has no effect, as torch finds no accelerator.")

        def prepare(numbered: tuple[int, Any]) -> Any:
            positions = as_indices(numbered[1], len(inputs), "The sampler's batch", "inputs")  # type: ignore[arg-type]
            chosen = inputs[positions] if isinstance(inputs, np.ndarray) else positions
            drawn = self._draw(chosen, (seed, numbered[0]))
            return self._fill(drawn, 1) if fill_ahead else drawn

        def finish(prepared: Any) -> Any:
            batch = self._finish(prepared if fill_ahead else self._fill(prepared, threads))
            return torch.utils.data._utils.pin_memory.pin_memory(batch) if pin else batch

        ahead = self.prefetch_factor and self.prefetch_factor * threads
        return map(finish, ordered_map(prepare, enumerate(self._positions()), threads, ahead))


def overrides(instance: Any, ours: type, *methods: str) -> bool:
    """Whether a user's subclass, or the instance itself, has replaced one of these methods."""
    return any(
        getattr(getattr(instance, name), "__func__", None) is not getattr(ours, name)
        for name in methods
    )
