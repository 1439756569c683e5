"""Argument checks and seeds that the PyG and Quiver layers share."""

from typing import Any

import torch

from graphmill.base.errors import InputError, quote


def check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} is {quote(value)}, but must be one of: {', '.join(choices)}.")


def next_seed(generator: torch.Generator | None = None) -> int:
    """Drawn from torch, so that `torch.manual_seed` makes a run repeat."""
    return int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))
