"""What `NeighborLoader` and `LinkNeighborLoader` share: a sample becomes a batch, on every rank."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphmill.interop.pyg.attributes import Attributes, can_be_read_ahead, check_feature_stores
from graphmill.interop.pyg.cuda import CudaAttributes
from graphmill.interop.pyg.sampling import PygSampling
from graphmill.interop.pyg.threaded import Key, Prepare, ThreadedLoader
from graphmill.sampling.epochs import stop_with_any_rank

Transform = Callable[[Any], Any]


class NeighborhoodLoader(ThreadedLoader):
    """Subclasses draw a batch's `SamplerOutput`, and add the fields that describe its inputs."""

    input_data: Any

    def __init__(
        self,
        data: Any,
        sampling: PygSampling,
        inputs: int,
        transform: Transform | None,
        transform_sampler_output: Transform | None,
        filter_per_worker: bool | None,
        options: dict[str, Any],
    ) -> None:
        check_feature_stores(data)
        self.data, self.filter_per_worker = data, filter_per_worker
        self.transform, self.transform_sampler_output = transform, transform_sampler_output
        self._sampling, self._attributes = sampling, Attributes()
        if sampling.gpu:
            self._attributes = CudaAttributes(sampling.sampler)
            options = options | {"pin_memory": False}
            # A batch's inputs are chosen on the host.
            given = vars(self.input_data)
            given |= {name: each.cpu() for name, each in given.items() if torch.is_tensor(each)}
        super().__init__(range(inputs), options)
        # On a partitioned graph, every rank takes as many steps as the one with most.
        self._steps = None
        if sampling.group.size > 1:
            self._steps = int(sampling.group.all_reduce(super().__len__(), "max"))

    def __len__(self) -> int:
        return super().__len__() if self._steps is None else self._steps

    def _sample(self, positions: torch.Tensor, key: Key) -> Any:
        raise NotImplementedError

    def _add_input_fields(self, batch: Any, metadata: Any) -> None:
        raise NotImplementedError

    def __call__(self, index: Any) -> Any:
        """The batch for some positions among the inputs."""
        return self._collate(index)

    def _draw(self, inputs: Any, key: Key) -> Any:
        positions = torch.as_tensor(inputs, dtype=torch.int64, device="cpu").reshape(-1)
        return self._sampling.sampler.core.aside(lambda: self._sample(positions, key))

    def _can_fill_ahead(self) -> bool:
        return (
            self._steps is None
            and self._sampling.gpu is None
            and self.filter_per_worker is not False
            and self.transform_sampler_output is None
            and can_be_read_ahead(self.data)
        )

    def _fill(self, drawn: Any, threads: int) -> Any:
        drawn = drawn()
        if self.transform_sampler_output is not None:
            drawn = self.transform_sampler_output(drawn)
        batch = self._attributes.batch(self.data, drawn, threads)
        self._sampling.topology.add_edges(batch, drawn)
        self._add_input_fields(batch, drawn.metadata)
        return batch

    def _finish(self, batch: Any) -> Any:
        return batch if self.transform is None else self.transform(batch)

    def _epoch(self, prepare: Prepare, finish: Transform) -> Iterator[Any]:
        # A copy places its graph now, on this thread's current GPU. New threads start on GPU 0.
        self._sampling.sampler.core.backend()
        if self._steps is None:
            return super()._epoch(prepare, finish)
        # Collective calls belong to the caller's thread.
        padded = itertools.chain(self._positions(), itertools.repeat(range(0)))
        numbered = zip(range(self._steps), padded, strict=False)
        return stop_with_any_rank(self._sampling.group, map(finish, map(prepare, numbered)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
