"""Numba kernels. Write `cpu.walks.step(...)`: a module, and Numba, is imported on first use."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
