"""A torch `DataLoader` whose workers are threads, so batches are never copied between processes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from graphmill.base.errors import InputError, quote
from graphmill.base.messages import warn
from graphmill.base.settings import MAX_THREADS
from graphmill.base.threads import ordered_map, thread_count
from graphmill.interop.arguments import next_seed
from graphmill.interop.pyg.attributes import Attributes, can_be_read_ahead, check_feature_stores
from graphmill.interop.pyg.sampling import PygSampling
from graphmill.sampling.epochs import stop_with_any_rank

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


class ThreadedLoader(DataLoader[Any]):
    """Subclasses draw a batch's `SamplerOutput`, and add the fields that describe its inputs."""

    def __init__(
        self,
        data: Any,
        sampling: PygSampling,
        inputs: int,
        transform: Callable[[Any], Any] | None,
        transform_sampler_output: Callable[[Any], Any] | None,
        filter_per_worker: bool | None,
        options: dict[str, Any],
    ) -> None:
        check_feature_stores(data)
        self.data, self.filter_per_worker = data, filter_per_worker
        self.transform, self.transform_sampler_output = transform, transform_sampler_output
        self._sampling, self._attributes = sampling, Attributes()
        passed_on = {name: options[name] for name in _PASSED_ON.split() if name in options}
        try:
            # Not by super(): a subclass also derives from PyG's loader, to pass for one.
            DataLoader.__init__(self, range(inputs), collate_fn=self.__call__, **passed_on)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"The batches cannot be cut: {error}.") from None
        # Set afterwards, since torch would hold them to its rules for processes.
        self.num_workers = options.get("num_workers", 0)
        self.prefetch_factor = options.get("prefetch_factor")
        vars(self)["persistent_workers"] = options.get("persistent_workers", False)
        # On a partitioned graph, every rank takes as many steps as the one with most.
        self._steps = None
        if sampling.group.size > 1:
            self._steps = int(sampling.group.all_reduce(DataLoader.__len__(self), "max"))

    def __len__(self) -> int:
        return DataLoader.__len__(self) if self._steps is None else self._steps

    def _draw(self, positions: torch.Tensor, key: tuple[int, int]) -> Any:
        raise NotImplementedError

    def _add_input_fields(self, batch: Any, metadata: Any) -> None:
        raise NotImplementedError

    def __call__(self, index: Any) -> Any:
        """The batch for some positions among the inputs."""
        sampled = self._sampled(index, (next_seed(self.generator), 0))
        return self._transformed(self._filled(sampled, 1))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """The user's transforms run on the caller's thread, so their random draws repeat too.

        Without workers, PyG shows what was written to `data` up to the last step. So then only
        the sampling runs ahead, and attributes are gathered when their batch is taken.
        """
        seed = next_seed(self.generator)
        threads = self.num_workers or min(thread_count(None), _DEFAULT_THREADS)
        fill_ahead = (
            self.num_workers > 0
            and self._steps is None
            and self.filter_per_worker is not False
            and self.transform_sampler_output is None
            and can_be_read_ahead(self.data)
        )
        pin = self.pin_memory and torch.accelerator.is_available()
        if self.pin_memory and not pin:
            warn("pin_memory=True has no effect, as torch finds no accelerator.")

        def prepare(numbered: tuple[int, Any]) -> Any:
            sampled = self._sampled(numbered[1], (seed, numbered[0]))
            return self._filled(sampled, 1) if fill_ahead else sampled

        def finish(prepared: Any) -> Any:
            batch = self._transformed(prepared if fill_ahead else self._filled(prepared, threads))
            return torch.utils.data._utils.pin_memory.pin_memory(batch) if pin else batch

        if self._steps is not None:  # collective calls belong to the caller's thread
            padded = itertools.chain(self._index_sampler, itertools.repeat(range(0)))
            numbered = zip(range(self._steps), padded, strict=False)
            return stop_with_any_rank(self._sampling.group, map(finish, map(prepare, numbered)))
        ahead = self.prefetch_factor and self.prefetch_factor * threads
        return map(finish, ordered_map(prepare, enumerate(self._index_sampler), threads, ahead))

    def _sampled(self, index: Any, key: tuple[int, int]) -> Any:
        positions = torch.as_tensor(index, dtype=torch.int64, device="cpu").reshape(-1)
        return self._draw(positions, key)

    def _filled(self, sampled: Any, threads: int) -> Any:
        if self.transform_sampler_output is not None:
            sampled = self.transform_sampler_output(sampled)
        batch = self._attributes.batch(self.data, sampled, threads)
        self._sampling.topology.add_edges(batch, sampled)
        self._add_input_fields(batch, sampled.metadata)
        return batch

    def _transformed(self, batch: Any) -> Any:
        return batch if self.transform is None else self.transform(batch)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def check_options(options: dict[str, Any]) -> None:
    """Refuses what this loader cannot honour, before the graph is built."""
    for name, value in options.items():
        if name in _REFUSED:
            # Lightning makes a loader again from the attributes of the first.
            ours = isinstance(getattr(value, "__self__", None), ThreadedLoader)
            ours = ours or isinstance(value, PygSampling)
            if not (ours or isinstance(value, range) or value in (None, 0, "")):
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
