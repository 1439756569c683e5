"""A table's gradient between `backward()` and `TableOptimizer.step()`.

Torch's tools act on `parameter.grad`, and a table's rows are no parameter. So each module has a
proxy parameter of three values, whose gradient is set to the table's gradient norm, a tiny multiple
of that, and zero. `clip_grad_norm_` then finds the right total, and whatever the loop did can be
read back: a factor from the second value, a clip by value from the first, and anything else from
the third. In a group every rank shows the same numbers, so all ranks clip and skip alike.
"""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.table.eviction import Hold
from graphmill.table.keys import Push, UnfitGradientError
from graphmill.table.optimizers import Optimizer
from graphmill.table.table import EmbeddingTable

PROXY_SIZE = 3
# Too small to count in a norm or to be clipped by value, but far above float32's smallest.
_TINY, _LEAST_NORM = 2.0**-40, 1e-12
_TOLERANCE = 1e-5
_LARGEST_NORM = 1e18

# By the id of its table. Only a `TableOptimizer` keeps one alive.
GRADIENTS: "weakref.WeakValueDictionary[int, TableGradient]" = weakref.WeakValueDictionary()


class TableGradient:
    """The sum of a table's gradients since they were cleared, each key once, on the key's rank."""

    def __init__(self, table: EmbeddingTable) -> None:
        self.table = table
        # By id, since tensors compare by value.
        self.proxies: dict[int, torch.Tensor] = {}
        self.clear()

    @staticmethod
    def of(table: EmbeddingTable, proxies: Sequence[torch.Tensor]) -> "TableGradient":
        """The table's one gradient, which these proxies show too."""
        gradient = GRADIENTS.setdefault(id(table), TableGradient(table))
        gradient.proxies |= {id(proxy): proxy for proxy in proxies}
        return gradient

    def clear(self) -> None:
        self._sum: Push | None = None
        self._finite = True
        self._holds: list[Hold | None] = []
        self._shown: list[tuple[torch.Tensor, list[float]]] = []
        # The p of the p-norm that the proxies show, or None once a clip by value has spoilt it.
        self._order: float | None = 2.0
        self._hidden = False
        self._awaits_step = False
        # Whether another optimiser has stepped first, so that its `zero_grad` must spare this.
        self.is_shielded = False

    def add(self, push: Push, holds: Sequence[Hold | None]) -> None:
        """Adds one backward pass. In a group, this is collective."""
        table, group, coalesced = self.table, self.table.group, None
        with group.raise_on_all(), contextlib.suppress(UnfitGradientError):
            coalesced = table.backend.coalesce(push)
        if group.all_reduce(coalesced is None) or coalesced is None:
            self._finite = False
        elif self._finite:
            arrived = table.backend.send_to_owners(coalesced)
            parts = [arrived] if self._sum is None else [self._sum, arrived]
            if len(parts) > 1 or group.size > 1:
                coalesced = None
                with contextlib.suppress(UnfitGradientError):
                    coalesced = table.backend.coalesce(Push.joined(parts))
            self._sum, self._finite = coalesced, not group.all_reduce(coalesced is None)
        self._holds += holds
        self._awaits_step, self.is_shielded = True, False
        self._show(2.0)

    def _values(self) -> torch.Tensor:
        assert self._sum is not None
        values: Any = self._sum.gradients
        return torch.from_numpy(values) if isinstance(values, np.ndarray) else values

    def _norms(self, order: float) -> tuple[float, float]:
        """The norm and the largest magnitude, over all ranks."""
        if not self._finite:
            return math.inf, math.inf
        local = [0.0, 0.0]
        if len(values := self._values()):
            least, most = values.aminmax()
            of_rows = torch.linalg.vector_norm(values, order, dim=1).double()
            local = [float(torch.linalg.vector_norm(of_rows, order)), float(max(most, -least))]
        norms, largest = self.table.group.all_gather(np.array([local]))[0].T
        return max(float(np.linalg.norm(norms, order)), _LEAST_NORM), largest.max()

    def _show(self, order: float) -> None:
        """Shares the norm among the modules. The first has enough to notice any clip by value."""
        proxies = [proxy for proxy in self.proxies.values() if proxy.requires_grad]
        (norm, largest), others = self._norms(order), max(len(proxies) - 1, 0)
        first = rest = max(norm / (others + 1) ** (1 / order), largest)
        if others and self._finite and order < math.inf:
            rest = norm * (max(1 - (first / norm) ** order, 0) / others) ** (1 / order)
        self._order = order
        self._shown = [
            (proxy, np.array([rest if at else first, norm * _TINY, 0], np.float32).tolist())
            for at, proxy in enumerate(proxies)
        ]
        self.reveal()

    def show_norm(self, order: float) -> None:
        """Makes the proxies right for a p-norm that torch is about to take."""
        self.read_changes()
        if self._shown and order != self._order:
            self._show(order)

    def shield(self) -> None:
        self.is_shielded = self._awaits_step and self._finite

    def hide(self) -> None:
        """Shows zeros until `reveal`, so that another optimiser can do no harm."""
        self.read_changes()
        self._hidden = True
        for proxy, _ in self._shown:
            set_gradient(proxy, [0.0] * PROXY_SIZE)

    def reveal(self) -> None:
        self._hidden = False
        for proxy, values in self._shown:
            set_gradient(proxy, values)

    def read_changes(self) -> None:
        """Does to the table's gradient what the loop has done to the proxies' gradients."""
        if not self._shown or (self._hidden and self._shown[0][0].grad is not None):
            return None
        proxies, shown = zip(*self._shown, strict=True)
        before, now = np.array(shown), np.array([_gradient_of(proxy) for proxy in proxies])
        if not now.any():
            return self.clear()
        if not self._finite or (now == before).all():
            return None
        if (abs(now) < _LARGEST_NORM).all():
            self._rescale(before, now)
        else:
            self._finite = False
        self._shown = list(zip(proxies, now.tolist(), strict=True))
        return None

    def _rescale(self, before: Array, now: Array) -> None:
        factors = now[:, 1] / before[:, 1]
        expected, found = abs(before[:, 0] * factors), abs(now[:, 0])
        if now[:, 2].any() or (found > expected * (1 + _TOLERANCE)).any():
            raise InputError(
                "The loop changed a table's gradient in a way that the table cannot follow. It can "
                "be scaled, clipped by norm or by value, and cleared. Leave the modules' `proxy` "
                "parameters out of anything else."
            )
        if not np.allclose(factors, factors[0], rtol=_TOLERANCE, atol=0):
            raise InputError(
                "Modules that share a table were clipped or cleared apart, but the table has one "
                "gradient. Treat them in one call, or give each a table of its own."
            )
        values = self._values().mul_(factors[0])
        if (clipped := found < expected * (1 - _TOLERANCE)).any():
            values.clamp_(-found[clipped].min(), found[clipped].min())
            self._order = None

    def check(self) -> None:
        """Comes before any table's `step`, so that a refusal changes no row of any."""
        self.read_changes()
        if not self._finite:
            raise UnfitGradientError(
                "A table's gradient holds NaN, infinity or a value too large to square. No row was "
                "changed. Call zero_grad() to go on, or step through a GradScaler, which skips."
            )

    def step(self, optimizer: Optimizer | None) -> None:
        """Steps the table by `optimizer`; None stands for a learning rate of zero."""
        if self._sum is not None and optimizer is not None:
            self.table.local.push(self._sum, self._holds, optimizer)
        self._holds, self._awaits_step, self.is_shielded = [], False, False


def _gradient_of(proxy: torch.Tensor) -> list[float]:
    return [0.0] * PROXY_SIZE if proxy.grad is None else proxy.grad.tolist()


def set_gradient(proxy: torch.Tensor, values: list[float]) -> None:
    """In place where there is one, since it may be a view of a bucket of DDP's."""
    if proxy.grad is None:
        proxy.grad = torch.empty_like(proxy)
    proxy.grad.detach().copy_(torch.tensor(values))
