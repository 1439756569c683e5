"""Hooks into torch's optimisers, clipping and `GradScaler`, for what a module cannot see by itself.

`Adam(model.parameters())` holds the proxies too. It must not unscale or clear a gradient that a
`TableOptimizer` has yet to use, so those gradients are hidden from it while it works.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.optim import optimizer as optimizers
from torch.utils._pytree import tree_leaves

from graphmill.interop.torch.backward import BackwardPass, refuse_late_changes
from graphmill.interop.torch.gradient import GRADIENTS, TableGradient

# A key that only the parameter groups of a `TableOptimizer` have.
TABLE_GROUP = "table_rule"


@functools.cache
def install() -> None:
    """Called by the first lookup that trains."""
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    # GradScaler and clipping have no hooks.
    clip_grad._get_total_norm = _showing(clip_grad._get_total_norm)
    scaler: Any = torch.amp.GradScaler
    scaler.scale, scaler.unscale_ = _marking(scaler.scale), _hiding(scaler.unscale_)


def _gradients_in(optimizer: Any) -> set[TableGradient]:
    """The tables' gradients whose proxies are in an ordinary optimiser."""
    groups = [group for group in optimizer.param_groups if TABLE_GROUP not in group]
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return {each for each in list(GRADIENTS.values()) if not held.isdisjoint(each.proxies)}


def _hide_from(optimizer: Any) -> None:
    gradients = _gradients_in(optimizer)
    for gradient in gradients:
        gradient.hide()
    if gradients and "zero_grad" not in vars(optimizer):
        optimizer.zero_grad = functools.partial(_zero_grad, weakref.ref(optimizer))


def _reveal_to(optimizer: Any) -> None:
    for gradient in _gradients_in(optimizer):
        gradient.reveal()
        gradient.shield()


@torch.compiler.disable
def _zero_grad(reference: Any, *arguments: Any, **keywords: Any) -> None:
    optimizer = reference()
    waiting = [gradient for gradient in _gradients_in(optimizer) if gradient.is_shielded]
    for gradient in waiting:
        gradient.hide()
    type(optimizer).zero_grad(optimizer, *arguments, **keywords)
    for gradient in waiting:
        gradient.reveal()


@torch.compiler.disable
def _before_step(optimizer: Any, arguments: Any, keywords: Any) -> Any:
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    if not callable(closure):
        refuse_late_changes()
        _hide_from(optimizer)
        return None

    def watched() -> Any:
        _reveal_to(optimizer)
        loss = closure()
        refuse_late_changes()
        _hide_from(optimizer)
        return loss

    _hide_from(optimizer)
    if len(arguments) > 1:
        return (arguments[0], watched, *arguments[2:]), keywords
    return arguments, keywords | {"closure": watched}


@torch.compiler.disable
def _after_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
    _reveal_to(optimizer)


def _hiding(unscale: Callable[..., None]) -> Callable[..., None]:
    @torch.compiler.disable
    @functools.wraps(unscale)
    def hiding(self: Any, optimizer: Any) -> None:
        _hide_from(optimizer)
        try:
            unscale(self, optimizer)
        finally:
            _reveal_to(optimizer)

    return hiding


def _showing(total_norm: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    @functools.wraps(total_norm)
    def showing(tensors: Any, norm_type: Any = 2.0, *others: Any, **keywords: Any) -> Any:
        given = set(map(id, tensors))
        for gradient in list(GRADIENTS.values()):
            if any(id(proxy.grad) in given for proxy in gradient.proxies.values()):
                gradient.show_norm(float(norm_type))
        return total_norm(tensors, norm_type, *others, **keywords)

    return showing


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    def mark(gradient: torch.Tensor) -> None:
        if current := BackwardPass.current():
            current.is_scaled = True

    @torch.compiler.disable
    @functools.wraps(scale)
    def marking(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        for each in tree_leaves(scaled) if self.is_enabled() else ():
            if isinstance(each, torch.Tensor) and each.requires_grad:
                each.register_hook(mark)
        return scaled

    return marking
