"""Collects the gradients of one backward pass, and hands them over when it ends.

A table that was looked up several times then gets their sum, as a parameter would, and a pass that
fails halfway changes no row.
"""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from graphmill.base.errors import InputError
from graphmill.interop.torch.gradient import GRADIENTS, PROXY_SIZE, TableGradient, set_gradient
from graphmill.table.eviction import Hold
from graphmill.table.keys import Push
from graphmill.table.table import EmbeddingTable

_REMEDY = (
    "Make a graphmill.interop.torch.TableOptimizer(model), and use it as you use your optimiser."
)
# The proxy's gradient after a step.
# Not zero, so that clearing it can be told from clipping it; and too small to count in a norm.
_MARK = [1e-20] * PROXY_SIZE
# The proxies of tables that have stepped by themselves, and what their gradients then were.
_stepped = WeakIdKeyDictionary()
# The passes that are running, by torch's number for them.
_open: "weakref.WeakValueDictionary[int, BackwardPass]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


@dataclass
class _Lookups:
    pushes: list[Push] = field(default_factory=list)
    holds: list[Hold | None] = field(default_factory=list)
    # Each proxy, by id, with the state of its gradient before the pass.
    proxies: dict[int, tuple[torch.Tensor, Any]] = field(default_factory=dict)


class BackwardPass:
    """Torch's engine owns it until the pass ends."""

    def __init__(self) -> None:
        self.is_scaled = False
        self._lookups: dict[tuple[EmbeddingTable, TableGradient | None], _Lookups] = {}

    @classmethod
    def current(cls) -> "BackwardPass | None":
        if (task := torch._C._current_graph_task_id()) < 0:
            return None
        with _lock:
            if (found := _open.get(task)) is None:
                found = _open[task] = cls()
                # Queued twice, so that it follows DDP's callback, which rewrites gradients.
                queue = torch.autograd.Variable._execution_engine.queue_callback
                queue(lambda: queue(found._end))
        return found

    def add(
        self, table: EmbeddingTable, proxy: torch.Tensor, push: Push, hold: Hold | None
    ) -> None:
        gradient = GRADIENTS.get(id(table))
        with _lock:
            if gradient is not None and (table, gradient) not in self._lookups:
                gradient.read_changes()  # now, before autograd writes to the proxies
            lookups = self._lookups.setdefault((table, gradient), _Lookups())
            lookups.pushes.append(push)
            lookups.holds.append(hold)
            lookups.proxies.setdefault(id(proxy), (proxy, _state_of_gradient(proxy)))

    @torch.compiler.disable
    def _end(self) -> None:
        # `torch.autograd.grad` runs a pass too, but leaves every `.grad` alone.
        reached = {
            target: lookups
            for target, lookups in self._lookups.items()
            if any(
                _state_of_gradient(proxy) != before for proxy, before in lookups.proxies.values()
            )
        }
        self._lookups = {}
        if self.is_scaled and any(gradient is None for _, gradient in reached):
            raise InputError(
                "A GradScaler has scaled this loss, and a table that steps at the end of backward "
                f"can neither unscale nor skip. No row was changed. {_REMEDY}"
            )
        alone = [lookups for (_, gradient), lookups in reached.items() if gradient is None]
        proxies = [proxy for lookups in alone for proxy, _ in lookups.proxies.values()]
        if any(id(proxy) in each.proxies for each in GRADIENTS.values() for proxy in proxies):
            raise InputError(
                "A module's table was replaced after its TableOptimizer was made. Make a new one."
            )
        for (table, gradient), lookups in reached.items():
            if gradient is None:
                table.backend.push(Push.joined(lookups.pushes), releasing=lookups.holds)
            else:
                gradient.add(Push.joined(lookups.pushes), lookups.holds)
        for proxy in proxies:
            set_gradient(proxy, _MARK)
        for proxy in proxies:  # only now, since views of one bucket of DDP's share a version
            _stepped[proxy] = _state_of_gradient(proxy)


def _state_of_gradient(proxy: torch.Tensor) -> tuple[int, int] | None:
    """Changes whenever the gradient is written to or replaced."""
    return None if proxy.grad is None else (proxy.grad.data_ptr(), proxy.grad._version)


def refuse_late_changes() -> None:
    """Raises if the loop has clipped or scaled gradients by which a table had stepped already."""
    stepped = list(_stepped.items())
    _stepped.clear()
    for proxy, before in stepped:
        now = _state_of_gradient(proxy)
        if now is not None and now[1] != before[1] and proxy.grad.any():
            raise InputError(
                "The loop clips or scales gradients, but a table steps at the end of backward, "
                f"before that. {_REMEDY}"
            )
