"""Quiver names GPUs by number. Without any, each number stands for the CPU."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, quote
from graphmill.kernels.cuda.device import get_device, has_gpu


def check_device_list(device_list: Any) -> None:
    if not isinstance(device_list, Sized) or isinstance(device_list, str):
        raise InputError(f"device_list is {quote(device_list)}, but must be a list, as in [0].")


def init_p2p(device_list: Sequence[int]) -> None:
    """Opens these GPUs, so that one that is missing shows at the start. No GPU reads another's
    cache here, so there is no peer access to turn on."""
    check_device_list(device_list)
    for device in device_list if has_gpu() else ():
        get_device(f"cuda:{device}")


def device_name(device: Any) -> str:
    return f"cuda:{device}" if isinstance(device, int | np.integer) else str(device)


def placed(values: Array | torch.Tensor, device: Any) -> torch.Tensor:
    name = device_name(device)
    if name == "cpu" or not has_gpu():
        return torch.as_tensor(values)
    return get_device(name).upload(values)
