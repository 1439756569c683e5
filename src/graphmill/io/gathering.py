"""Joins the chunks of a column into one array."""

from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array

_SEGMENT_ROWS = 1 << 23
_NARROWEST = {"id": "int32", "text": "int32", "time": "int64"}


class ColumnBuilder:
    """Fills segments and frees each as it joins them, so a column is never in memory twice."""

    def __init__(self, kind: str) -> None:
        self._kind, self._segments = kind, list[Any]()
        self._spare: Array = np.empty(0, _NARROWEST.get(kind, kind))
        self._filled = self._rows = self.bytes = 0

    def add(self, values: Any) -> None:
        self.bytes, self._rows = self.bytes + values.nbytes, self._rows + len(values)
        if not isinstance(values, np.ndarray):
            self._seal()
            self._segments.append(values)
            return
        dtype = np.result_type(self._spare, values)
        if self._filled + len(values) > len(self._spare) or dtype != self._spare.dtype:
            self._seal()
            room = min(8 * (self._rows - len(values)), _SEGMENT_ROWS)
            self._spare = np.empty(max(room, len(values)), dtype)
        self._spare[self._filled : self._filled + len(values)] = values
        self._filled += len(values)

    def _seal(self) -> None:
        if self._filled:
            self._spare.resize(self._filled, refcheck=False)
            self._segments.append(self._spare)
            self._spare, self._filled = np.empty(0, self._spare.dtype), 0

    def finish(self) -> Any:
        self._seal()
        segments = self._segments
        if self._kind == "text" or not all(isinstance(each, np.ndarray) for each in segments):
            import pyarrow as pa

            return pa.chunked_array([*map(arrow.as_text, segments)], pa.large_string())
        out, end = np.empty(self._rows, self._spare.dtype), self._rows
        while segments:
            out[end - len(segments[-1]) : end] = segments[-1]
            end -= len(segments.pop())
        return out
