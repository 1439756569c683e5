"""Writes vectors as lines of `id<separator>v1 v2 ...`, with digits that read back exactly."""

from typing import IO, Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, read_only
from graphmill.base.errors import InputError, quote
from graphmill.base.threads import ordered_map, spans
from graphmill.kernels import cpu

_BLOCK_VALUES = 1 << 18


def as_text(ids: Any) -> Any:
    """An Arrow or NumPy column of ids as Arrow text, in one piece."""
    is_strings = isinstance(ids, np.ndarray) and ids.dtype.kind not in "iu"
    return arrow.from_strings(ids.tolist()) if is_strings else arrow.whole(arrow.as_text(ids))


def refuse_ids(ids: Any, pattern: str, fault: str) -> None:
    """Refuses the first id that matches `pattern`. `fault` ends the sentence 'The id "x" ...'."""
    import pyarrow as pa
    import pyarrow.compute as pc

    is_text = pa.types.is_large_string(ids.type) or pa.types.is_string(ids.type)
    if is_text and len(unfit := ids.filter(pc.match_substring_regex(ids, pattern))):
        raise InputError(f"The id {quote(unfit[0].as_py())} {fault}")


def row_blocks(count: int, dim: int) -> list[tuple[int, int]]:
    return spans(count, max(1, _BLOCK_VALUES // dim))


def write_vector_lines(
    file: IO[bytes],
    ids: Any,
    vectors: Array,
    *,
    separator: str = " ",
    delimiter: str = " ",
    rows: Array | None = None,
    threads: int | None = None,
) -> None:
    """Writes a line per vector; with `rows`, those vectors in that order.

    `ids` is an Arrow or NumPy column, or None for numbers alone. Ids are written as they are: use
    `refuse_ids` first for those that the format cannot hold.
    """
    if vectors.ndim != 2 or not vectors.shape[1] or (ids is not None and len(ids) != len(vectors)):
        raise ValueError("Expected one vector per id.")
    kernels = cpu.vector_lines

    def format_block(span: tuple[int, int]) -> Array:
        chosen = np.arange(*span) if rows is None else rows[slice(*span)]
        block = read_only(np.ascontiguousarray(vectors[chosen], np.float32))
        heads, offsets = np.empty(0, np.uint8), np.zeros(len(block) + 1, np.int64)
        if ids is not None:
            some = ids[chosen] if isinstance(ids, np.ndarray) else arrow.take(ids, chosen)
            offsets, heads = arrow.to_packed(arrow.joined(as_text(some), separator))
        out = np.empty(offsets[-1] + block.size * kernels.MOST_BYTES, np.uint8)
        arguments = read_only(heads), read_only(offsets), block, ord(delimiter), out
        return out[: kernels.write_lines(*arguments)]

    blocks = row_blocks(len(vectors if rows is None else rows), vectors.shape[1])
    for lines in ordered_map(format_block, blocks, threads):
        file.write(lines.data)
