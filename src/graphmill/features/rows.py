"""`HostRows`: features in an array, a CPU tensor or a mapped .npy file, viewed as bytes."""

import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base import shared_memory
from graphmill.base.arrays import Array, as_array, read_only, type_name
from graphmill.base.errors import InputError, printable, quote, require
from graphmill.base.paths import as_path
from graphmill.graph import pyg

NO_BYTES = read_only(np.empty(0, np.uint8))


class HostRows(shared_memory.Shareable):
    """`dtype` is the type as NumPy holds it, and `torch_name` torch's name if it is a tensor's."""

    def __init__(self, rows: Any, bfloat16: bool) -> None:
        array, self.torch_name = _as_rows(rows, bfloat16)
        self.shape, self.dtype = array.shape, array.dtype
        self.width = math.prod(array.shape[1:]) * array.itemsize
        # A tensor is viewed anew for each gather, since torch may move it (see `may_move`).
        is_view = hasattr(rows, "is_shared") and array.ctypes.data == rows.data_ptr()
        self._tensor = rows.detach() if is_view else None
        self._bytes = NO_BYTES if is_view else _as_bytes(array)

    def __len__(self) -> int:
        return self.shape[0]

    def bytes(self) -> Array:
        tensor = self._tensor
        return self._bytes if tensor is None else _as_bytes(_tensor_as_array(tensor))

    def by_row(self) -> Array:
        return self.bytes().reshape(len(self), self.width)

    def is_mapped(self) -> bool:
        return shared_memory.is_mapped_file(self._bytes)

    def may_change(self) -> bool:
        """Whether the caller can write to the rows, or to an array that they are a view of."""
        array: Any = self._bytes
        while isinstance(array, np.ndarray) and not array.flags.writeable:
            array = array.base
        return self._tensor is not None or isinstance(array, np.ndarray)

    def prepare_to_share(self) -> None:
        """Torch can itself send a tensor that is in its own shared memory."""
        tensor = self._tensor
        if tensor is not None and (
            shared_memory.may_move(tensor) or tensor.untyped_storage().filename
        ):
            view = self.bytes()
            moved = shared_memory.shared(view)
            self._bytes, self._tensor = read_only(view.copy()) if moved is view else moved, None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _bytes=read_only(state["_bytes"]))


def _as_bytes(array: Array) -> Array:
    return read_only(array.reshape(-1).view(np.uint8))


def _as_rows(rows: Any, bfloat16: bool) -> tuple[Array, str | None]:
    torch, torch_name = sys.modules.get("torch"), None
    if torch is not None and isinstance(rows, torch.Tensor):
        array, torch_name = _tensor_as_array(rows), str(rows.dtype).removeprefix("torch.")
    elif isinstance(rows, str | os.PathLike):
        array = _map_file(as_path(rows))
    elif hasattr(rows, "toarray"):
        raise InputError("The features are a sparse matrix. Pass features.toarray().")
    elif pyg.is_data(rows) or isinstance(rows, Mapping):
        raise InputError(
            f"The features are a {type(rows).__name__}. Pass one array, such as data.x, or those "
            "of all node types concatenated in the order of graph.node_types."
        )
    else:
        array = as_array(rows, "The feature array")
    where = printable(rows) if isinstance(rows, str | os.PathLike) else "The feature array"
    if array.ndim == 0:
        raise InputError(f"{where} is one value, {quote(array)}, but must have a row per node.")
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise InputError(f"{where} holds {type_name(array.dtype)} values, but must hold numbers.")
    if not array.flags.c_contiguous:
        if shared_memory.is_mapped_file(array):
            raise InputError(
                f"{where} is not stored row by row, so it cannot be read in place. "
                "Save numpy.ascontiguousarray(features) instead."
            )
        array = np.ascontiguousarray(array)
    if not bfloat16 or torch_name == "bfloat16":
        return array, torch_name
    if array.dtype not in (np.int16, np.uint16):
        raise InputError(
            f"{where} holds {array.dtype.name}, but bfloat16=True reads 16-bit integers as bits. "
            "To convert, pass torch.as_tensor(features).bfloat16()."
        )
    require("torch", "torch")
    return array.view(np.int16), "bfloat16"


def _tensor_as_array(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
        raise InputError(
            "The features must be a dense tensor on the CPU. Pass features.to_dense().cpu()."
        )
    tensor = tensor.detach().resolve_conj().resolve_neg()
    try:
        return tensor.numpy()
    except TypeError:  # bfloat16 and the 8-bit floats travel as their bits
        return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()


def _map_file(path: Path) -> Array:
    where = printable(path)
    if not path.is_file():
        fault = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{where} {fault}. Name a .npy file, as numpy.save writes.")
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise InputError(f"{where} cannot be mapped: {error.strerror}.") from None
    except Exception:  # NumPy parses the header as Python, which can fail in many ways
        raise InputError(
            f"{where} is not a whole, uncompressed .npy file of numbers. Write it with numpy.save."
        ) from None
