"""`TableOptimizer`: steps a model's tables when the training loop says so."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from graphmill.base.errors import InputError, quote
from graphmill.interop.torch.gradient import TableGradient
from graphmill.interop.torch.loop_hooks import TABLE_GROUP
from graphmill.interop.torch.modules import TableModule
from graphmill.table.optimizers import FTRL, Adam, Optimizer
from graphmill.table.table import EmbeddingTable


class TableOptimizer(torch.optim.Optimizer):
    """Steps every table in `model`, each by its own rule, and no other parameter.

    Those tables then wait for `step()`, so gradient accumulation, clipping, schedulers,
    `GradScaler` and `zero_grad` work as they do for `torch.nn.Embedding`. There is one parameter
    group per table, whose "lr" starts as `lr`, or else as the table's learning rate.

    >>> import torch
    >>> from graphmill.interop.torch import Embedding, TableOptimizer
    >>> model = Embedding(gm.EmbeddingTable(dim=1, optimizer=gm.SGD(0.5), initial_scale=0))
    >>> optimizer = TableOptimizer(model)
    >>> for keys in ([7], [7, 8]):
    ...     model(keys).sum().backward()
    >>> optimizer.step()
    >>> model.table.pull([7, 8]).tolist()
    [[-1.0], [-0.5]]
    """

    def __init__(self, model: torch.nn.Module, lr: float | None = None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InputError(
                f"model is {quote(model)}, but must be a torch module. Pass the model itself, "
                "not its parameters."
            )
        proxies: dict[EmbeddingTable, list[torch.Tensor]] = {}
        for module in model.modules():
            if isinstance(module, TableModule):
                proxies.setdefault(module.table, []).append(module.proxy)
        if not proxies:
            raise InputError("The model has no graphmill Embedding or EmbeddingBag to step.")
        self._rules = [table.optimizer for table in proxies]
        groups = [
            {"params": shared, **_tunable(rule)} | ({} if lr is None else {"lr": lr})
            for rule, shared in zip(self._rules, proxies.values(), strict=True)
        ]
        for rule, group in zip(self._rules, groups, strict=True):
            _tuned(rule, group)  # refuses a bad rate now
        # Schedulers look here to learn whether they may cycle the momentum.
        common = {
            name: groups[0][name] for name in ("lr", "betas") if all(name in g for g in groups)
        }
        super().__init__(groups, common)
        self._gradients = [TableGradient.of(table, shared) for table, shared in proxies.items()]

    def __getstate__(self) -> dict[str, Any]:
        tables = [gradient.table for gradient in self._gradients]
        return super().__getstate__() | {"_rules": self._rules, "_tables": tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if tables := vars(self).pop("_tables", None):  # `load_state_dict` comes here without them
            shared = (group["params"] for group in self.param_groups)
            self._gradients = list(map(TableGradient.of, tables, shared))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses other parameters, which this would never step."""
        if TABLE_GROUP not in param_group:
            raise InputError("A TableOptimizer steps only tables. Use a torch optimiser beside it.")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the learning rates. The rules' state is in the tables, and so in the model's."""
        # Given several optimisers at once, torch's set_state_dict blends groups that share a proxy.
        if any("weight_decay" in group for group in state_dict["param_groups"]):
            raise InputError(
                "This state holds another optimiser's settings. Save and load each optimiser's "
                "state under its own name, such as with one get_optimizer_state_dict for each."
            )
        super().load_state_dict(state_dict)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps each row that has a gradient. As in torch, the gradient stays until cleared."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for gradient in self._gradients:
            gradient.check()
        for at, (gradient, group) in enumerate(
            zip(self._gradients, self.param_groups, strict=True)
        ):
            if (rule := gradient.table.optimizer) != self._rules[at]:  # the user assigned another
                self._rules[at] = rule
                group.update(_tunable(rule))
            gradient.step(_tuned(rule, group))
        return loss

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the tables' gradients, as the model's own `zero_grad` does."""
        super().zero_grad(set_to_none)
        for gradient in self._gradients:
            gradient.clear()


def _tunable(rule: Any) -> dict[str, Any]:
    """What a scheduler may change, under torch's names."""
    betas = {"betas": (rule.beta1, rule.beta2)} if isinstance(rule, Adam) else {}
    return {TABLE_GROUP: type(rule).__name__, "lr": rule.learning_rate, **betas}


def _tuned(rule: Any, group: dict[str, Any]) -> Optimizer | None:
    """The rule with the group's values. None where FTRL, which divides by the rate, must rest."""
    changes = {"learning_rate": float(group["lr"])}
    if isinstance(rule, Adam):
        changes["beta1"], changes["beta2"] = map(float, group["betas"])
    if isinstance(rule, FTRL) and 0 <= changes["learning_rate"] < 1e-9:
        return None
    unchanged = all(getattr(rule, name) == value for name, value in changes.items())
    return rule if unchanged else dataclasses.replace(rule, **changes)
