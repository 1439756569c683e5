"""`DeviceConfig`: features that come cut into a part for each GPU and one for the host."""

import os
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphmill.base.arrays import as_indices, check_fits
from graphmill.base.errors import InputError, printable
from graphmill.base.threads import spans

_ROWS_PER_COPY = 1 << 16


class DeviceConfig(NamedTuple):
    """A part is the path of a saved tensor of rows, or a tensor: of indices if `from_mmap` is given
    an array, and else of rows."""

    gpu_parts: Sequence[Any]
    cpu_part: Any


def joined_rows(array: Any, config: DeviceConfig, pooled: bool) -> tuple[torch.Tensor, int]:
    """The rows as Quiver numbers them, in float32, and the bytes that one GPU was to hold.

    Those of one clique's GPUs come first. Quiver takes 8 pooled GPUs as two cliques.
    """
    parts = [_Part(array, given) for given in config.gpu_parts]
    clique = 1 if not pooled else 4 if len(parts) == 8 else len(parts)
    for number, part in enumerate(parts[clique:], clique):
        if not torch.equal(part.given, parts[number % clique].given):
            raise InputError(
                f"gpu_parts[{number}] differs from gpu_parts[{number % clique}], which it is to "
                'replicate. Give the same rows, or pool them with "p2p_clique_replicate".'
            )
    cached = max((len(part.given) for part in parts), default=0)
    parts = [part for part in (*parts[:clique], _Part(array, config.cpu_part)) if len(part.given)]
    if len(shapes := {part.row_shape for part in parts}) != 1:
        raise InputError(f"The parts must have rows of one shape, but have {sorted(shapes)}.")
    shape = torch.Size([sum(len(part.given) for part in parts), *shapes.pop()])
    check_fits(4 * shape.numel(), "The parts", "Leave more rows to set_mmap_file.")
    rows = torch.empty(shape, dtype=torch.float32, device="cpu")
    for part, into in zip(parts, rows.split([len(part.given) for part in parts]), strict=True):
        for start, stop in spans(len(into), _ROWS_PER_COPY):
            into[start:stop] = part.rows(start, stop)
    return rows, cached * rows[0].nbytes


class _Part:
    def __init__(self, array: Any, given: Any) -> None:
        self._array = None
        if isinstance(given, str | os.PathLike):
            given = _load(given)
        elif array is not None:
            self._array, given = array, as_indices(given, len(array), "A part", "rows").copy()
        self.given = torch.as_tensor(given)
        self.row_shape = tuple((self.given if self._array is None else array).shape[1:])

    def rows(self, start: int, stop: int) -> torch.Tensor:
        taken = self.given[start:stop]
        return taken if self._array is None else torch.as_tensor(self._array[taken.numpy()])


def _load(path: Any) -> torch.Tensor:
    """Mapped, so that memory holds the rows once. No code in the file runs."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, OSError):
        saved = None
    if not torch.is_tensor(saved):
        fault = "holds no tensor" if os.access(path, os.R_OK) else "cannot be opened"
        raise InputError(f"{printable(path)} {fault}. Name a file of rows that torch.save wrote.")
    return saved
