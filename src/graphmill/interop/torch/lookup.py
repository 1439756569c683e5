"""One forward call of a module, as an autograd function whose backward pass collects a push."""

from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from graphmill.base.arrays import as_array
from graphmill.base.errors import InputError
from graphmill.interop.torch import loop_hooks
from graphmill.interop.torch.backward import BackwardPass, refuse_late_changes
from graphmill.table.eviction import Hold
from graphmill.table.hashing import hash_keys, holds_text
from graphmill.table.keys import Bags, Push, as_events
from graphmill.table.table import EmbeddingTable


class Lookup:
    """One forward call. It copies the keys, since a loader may reuse their buffer."""

    def __init__(
        self, table: EmbeddingTable, proxy: torch.Tensor, training: bool, keys: Any, events: Any
    ) -> None:
        """`events` are show, click and slot."""
        trains = training and proxy.requires_grad
        self._table, self._proxy = table, proxy if trains and torch.is_grad_enabled() else None
        # DDP waits for a gradient from every parameter, even from that of a module in `eval()`.
        in_ddp = DistributedDataParallel._get_active_ddp_module() is not None
        self._idle_proxy = proxy if in_ddp and proxy.requires_grad and not training else None
        # Set if an activation checkpoint is repeating the call during a backward pass.
        self._repeated_in = BackwardPass.current()
        first_of_two = trains and _in_autograd_function()
        self._creates = (self._proxy is not None or first_of_two) and not self._repeated_in
        if self._creates:
            _check_loop(table)
        # A table on the host answers on the keys' device, and one on a GPU on that GPU.
        self._like = keys if isinstance(keys, torch.Tensor) and keys.is_cuda else None
        keys = table.local.as_keys(hash_keys(keys) if holds_text(keys) else keys)
        if self._proxy is not None:
            keys = keys.copy() if isinstance(keys, np.ndarray) else keys.clone()
        self.keys = keys
        self._events = as_events(table.optimizer, tuple(keys.shape), *events)
        self._bags: Bags | None = None
        self._hold: Hold | None = None

    def drop(self, key: int) -> Any:
        """Flattens the keys and leaves one out. Gives the mask of those kept, on the host."""
        keys = self.keys.reshape(-1)
        mask = keys != (key % 2**64 if isinstance(keys, np.ndarray) else key)
        self.keys, kept = keys[mask], as_array(mask, "keys")
        self._events = None if self._events is None else self._events[kept]
        return kept

    def rows(self, bags: Bags | None = None) -> torch.Tensor:
        """A row for each key, or for each of the `bags`, which hold those keys."""
        self._bags = bags
        if self._proxy is None:
            idle = self._idle_proxy
            return self.pull() if idle is None else self.pull() + idle[:0].sum()
        self._hold = self._table.local.hold(self.keys)
        return _Function.apply(self._proxy, self)  # type: ignore[no-untyped-call]

    def pull(self) -> torch.Tensor:
        if self._bags is None:
            rows = self._table.pull(self.keys, create=self._creates)
        else:
            rows = self._table.backend.pull(self._bags.keys, self._creates, self._bags)
        if not isinstance(rows, np.ndarray):
            return rows
        return torch.from_numpy(rows) if self._like is None else to_device_of(self._like, rows)

    def collect(self, gradient: torch.Tensor) -> torch.Tensor:
        table, bags, current = self._table, self._bags, self._repeated_in or BackwardPass.current()
        assert current and self._proxy is not None
        # Averaged over ranks, as DDP does. That also copies it: autograd may reuse the tensor.
        shared = gradient.reshape(-1, table.dim).float() / table.group.size
        gradients = table.local.as_floats(shared, tuple(shared.shape), "gradients")
        if bags is None:
            push = Push(self.keys.reshape(-1), gradients, self._events)
        else:
            push = Push.of_bags(bags, gradients, self._events)
        current.add(table, self._proxy, push, self._hold)
        self._hold = None
        return torch.zeros_like(self._proxy)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: torch.Tensor, lookup: Lookup) -> torch.Tensor:
        ctx.lookup = lookup
        return lookup.pull()

    @staticmethod
    @torch.compiler.disable
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.lookup.collect(gradient.detach()), None


def to_device_of(other: torch.Tensor, values: Any) -> torch.Tensor:
    """A copy of an array or tensor on the device of `other`."""
    values = values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
    return other.new_empty(values.shape, dtype=values.dtype).copy_(values)


def _in_autograd_function() -> bool:
    """As in a reentrant checkpoint, which turns gradients off and repeats the call with them on.
    Unlike `no_grad`, that turns forward-mode gradients off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _check_loop(table: EmbeddingTable) -> None:
    loop_hooks.install()
    refuse_late_changes()
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is not None and ddp.process_group.size() > table.group.size:
        raise InputError(
            f"DistributedDataParallel runs on {ddp.process_group.size()} ranks, but the table on "
            f"{table.group.size}, so they would train different tables. Make it with "
            "group=gm.Group()."
        )
