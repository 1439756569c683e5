"""Torch modules over an `EmbeddingTable`. Their backward pass pushes, so they have no parameters.

Gradients wait until the backward pass ends. A table looked up several times then takes one step by
their sum, as a parameter would, and a pass that fails halfway changes no row.
"""

import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.base.arrays import as_array, as_integers
from graphmill.base.errors import InputError, quote, require
from graphmill.table.contents import Hold
from graphmill.table.keys import Bags, Push, as_bags, as_keys
from graphmill.table.table import EmbeddingTable

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["Embedding", "EmbeddingBag"]


class _Step:
    """What one backward pass has for one table. Torch's engine owns it until the pass ends."""

    def __init__(self, table: EmbeddingTable) -> None:
        self._table = table
        self._pushes: list[Push] = []
        self._holds: list[Hold | None] = []

    @classmethod
    def add(cls, table: EmbeddingTable, push: Push, hold: Hold | None) -> None:
        name = (id(table), torch._C._current_graph_task_id())
        with _steps_lock:
            if (step := _open_steps.get(name)) is None:
                step = _open_steps[name] = cls(table)
                torch.autograd.Variable._execution_engine.queue_callback(step._take)
            step._pushes.append(push)
            step._holds.append(hold)

    def _take(self) -> None:
        pushes, holds, self._pushes, self._holds = self._pushes, self._holds, [], []
        self._table._push(Push.joined(pushes), releasing=holds)


_steps_lock = threading.Lock()
_open_steps: weakref.WeakValueDictionary[tuple[int, int], _Step] = weakref.WeakValueDictionary()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, weights: Any, call: "_Call") -> Any:
        ctx.call, rows = call, call.pull()
        if ctx.needs_input_grad[1]:
            # Read now, since the table may take a step before the backward pass.
            ctx.save_for_backward(call.rows_of_keys())
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> Any:
        call: _Call = ctx.call
        gradient = gradient.detach().reshape(-1, call.table.dim).float()
        if call.table._settings.device != "cpu":
            gradient = call.table._floats(gradient, tuple(gradient.shape), "gradients")
        of_weights = None
        if ctx.needs_input_grad[1]:
            of_weights = call.weight_gradients(gradient, *ctx.saved_tensors)
        if call.trains:
            sources = None if call.bags is None else call.bags.bag_of_key()
            scales = None if call.bags is None else call.bags.scales
            # Averaged over ranks, as DDP does. That also copies it: autograd may reuse the tensor.
            shared = gradient / call.table._group.size
            gradients = call.table._floats(shared, tuple(shared.shape), "gradients")
            push = Push(call.keys.reshape(-1), gradients, sources, scales, *call.events)
            _Step.add(call.table, push, call.hold)
            call.hold = None
        return None, of_weights, None


class _Call:
    """One forward call, with its own copy of the keys, since a loader may reuse their buffer."""

    def __init__(self, module: "_TableModule", keys: Any, events: tuple[Any, Any, Any]) -> None:
        self.table = module.table
        self.trains = module.training and torch.is_grad_enabled()
        self.keys = self.table._keys(keys)
        if torch.is_grad_enabled():
            self.keys = self.keys.copy() if isinstance(self.keys, np.ndarray) else self.keys.clone()
        self.events = self.table._events(tuple(self.keys.shape), *events)
        # A table on the host answers on the keys' device, and one on a card on that card.
        self._like = keys if isinstance(keys, torch.Tensor) and keys.is_cuda else None
        self.bags: Bags | None = None
        self.mode = "sum"
        self.weights: Any = None
        self.hold: Hold | None = None

    def run(self) -> "torch.Tensor":
        if self.trains:
            self.hold = self.table._hold(self.keys)
        # Autograd calls backward only for an output that depends on something with a gradient.
        anchor = torch.empty(0, requires_grad=self.trains)
        return _Lookup.apply(anchor, self.weights, self)  # type: ignore[no-untyped-call]

    def pull(self) -> "torch.Tensor":
        if self.bags is None:
            rows = self.table.pull(self.keys, create=self.trains)
        else:
            rows = self.table._pull_bags(self.bags, create=self.trains)
        return self._tensor(rows)

    def _tensor(self, values: Any) -> "torch.Tensor":
        if not isinstance(values, np.ndarray):
            return values
        tensor = torch.from_numpy(values)
        return tensor if self._like is None else _beside(self._like, tensor, tensor.dtype)

    def rows_of_keys(self) -> "torch.Tensor":
        return self._tensor(self.table.pull(self.keys.reshape(-1), create=False))

    def weight_gradients(self, gradient: "torch.Tensor", rows: "torch.Tensor") -> "torch.Tensor":
        assert self.bags is not None
        bag = self.bags.bag_of_key()
        spread = gradient[_beside(gradient, torch.from_numpy(bag), torch.int64)]
        found = (rows * spread).sum(1)
        if self.mode == "mean":
            found /= _beside(found, torch.from_numpy(np.diff(self.bags.offsets)[bag]), found.dtype)
        return _beside(self.weights, found.reshape(self.weights.shape), self.weights.dtype)


def _beside(other: Any, tensor: "torch.Tensor", dtype: Any) -> "torch.Tensor":
    """A copy of `tensor` on the device of `other`."""
    return other.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


class _TableModule(torch.nn.Module):
    def __init__(self, table: EmbeddingTable) -> None:
        super().__init__()
        if not isinstance(table, EmbeddingTable):
            raise InputError(
                f"table is {quote(table)}, but must be a table, such as gm.EmbeddingTable(dim=16)."
            )
        self.table = table

    @property
    def embedding_dim(self) -> int:
        """The width of a row."""
        return self.table.dim

    def extra_repr(self) -> str:
        return repr(self.table)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, array in self.table._to_arrays().items():
            signed = array.view(np.int64) if array.dtype == np.uint64 else array
            destination[f"{prefix}table.{name}"] = torch.from_numpy(signed)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        start = f"{prefix}table."
        unexpected_keys += [
            k for k in state_dict if k.startswith(prefix) and not k.startswith(start)
        ]
        arrays = {
            name.removeprefix(start): as_array(tensor, name)
            for name, tensor in state_dict.items()
            if name.startswith(start)
        }
        if not arrays:
            missing_keys.append(f"{start}keys")
            return
        try:
            self.table._from_arrays(arrays)
        except InputError as error:
            error_msgs.append(f"{prefix}table: {error}")


class Embedding(_TableModule):
    """Like `torch.nn.Embedding`, for any 64-bit keys.

    In `eval()` or under `no_grad` the table does not change, and an unknown key gives zeros.

    >>> import torch
    >>> from graphmill.interop.torch import Embedding
    >>> table = gm.EmbeddingTable(dim=2, optimizer=gm.SGD(0.5), initial_scale=0)
    >>> Embedding(table)(torch.tensor([10**15, 7, 7])).sum().backward()
    >>> table.pull([10**15, 7]).tolist()
    [[-0.5, -0.5], [-1.0, -1.0]]
    """

    def forward(
        self, keys: Any, *, show: Any = None, click: Any = None, slot: Any = None
    ) -> "torch.Tensor":
        """A row for each key. `show`, `click` and `slot` are as in `EmbeddingTable.push`."""
        return _Call(self, keys, (show, click, slot)).run()


class EmbeddingBag(_TableModule):
    """Like `torch.nn.EmbeddingBag`, for any 64-bit keys. `mode` is "mean" or "sum"."""

    def __init__(
        self, table: EmbeddingTable, mode: str = "mean", include_last_offset: bool = False
    ) -> None:
        super().__init__(table)
        as_bags(as_keys([]), [0], mode, None)  # refuses a wrong mode now
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        keys: Any,
        offsets: Any = None,
        per_sample_weights: Any = None,
        *,
        show: Any = None,
        click: Any = None,
        slot: Any = None,
    ) -> "torch.Tensor":
        """A row for each bag: for each row of two-dimensional `keys`, or each of `offsets`."""
        call = _Call(self, keys, (show, click, slot))
        if offsets is not None and not self.include_last_offset:
            offsets = np.append(as_integers(offsets, "offsets"), len(call.keys))
        weights = per_sample_weights
        # Under no_grad, autograd still tells forward that such weights need a gradient.
        if isinstance(weights, torch.Tensor) and torch.is_grad_enabled():
            call.weights = weights
        if weights is not None:  # copied, as the keys are
            weights = as_array(weights, "per_sample_weights").copy()
        call.bags, call.mode = as_bags(call.keys, offsets, self.mode, weights), self.mode
        return call.run()
