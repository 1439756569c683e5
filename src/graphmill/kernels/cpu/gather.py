"""Copies chosen rows of a table, of any type, into consecutive rows.

The reads are random, so each line copied prefetches a line of a later row. Taking turns like that
keeps reads and writes both under way; prefetching a whole row at once was a quarter slower. A large
result would only push everything else out of the cache, so it is written with streaming stores,
which also spare reading each line before overwriting it.

A cache of rows is indexed by one word per 32 rows: in the low half, a bit for each row that it
holds; in the high half, how many it holds before these. That is small enough to stay in cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import _address, _call, prefetch, unsigned

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_BYTES_AHEAD = 5120
_WILL_NEED = 3


def _mover(size: int, streaming: bool) -> Callable[..., Any]:
    """(source, offset, target, offset): moves `size` bytes. A streaming target must be aligned."""
    kind = ir.VectorType(_I64, size // 8) if size > 8 else ir.IntType(8 * size)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, target = (
            builder.bitcast(
                _address(context, builder, types.void(*signature.args[at:]), values[at:], size),
                kind.as_pointer(),
            )
            for at in (0, 2)
        )
        stored = builder.store(builder.load(source, align=1), target, size if streaming else 1)
        if streaming:
            stored.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    def move(typing: Any, source: Any, start: Any, target: Any, place: Any) -> Any:
        return types.void(source, start, target, place), emit

    return intrinsic(move)


_move_1, _move_4, _move_8, _move_32 = (_mover(size, False) for size in (1, 4, 8, 32))
_stream_4, _stream_16 = (_mover(size, True) for size in (4, 16))


def _fence(typing: Any) -> Any:
    """Streaming stores are not ordered with others until this."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if context.codegen().magic_tuple()[0].startswith("x86"):
            _call(builder, "llvm.x86.sse.sfence", ir.VoidType(), [])
        else:
            builder.fence("seq_cst")

    return types.void(), emit


def _ones(typing: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, values: builder.ctpop(values[0])


def _advise(typing: Any, address: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.inttoptr(values[0], cgutils.voidptr_t)
        _call(builder, "posix_madvise", _I32, [start, values[1], _I32(_WILL_NEED)])

    return types.void(types.int64, types.int64), emit


def _hint(typing: Any, array: Any, offset: Any) -> Any:
    """A prefetch of a line that will be read once, and need not stay in the cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, checked_span=0)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _I32(0), _I32(0), _I32(1)])

    return types.void(array, offset), emit


_finish_streaming, _count_ones = intrinsic(_fence), intrinsic(_ones)
_ask_for_pages, _prefetch_once = intrinsic(_advise), intrinsic(_hint)


@inline
def _slot(index: Array, row: Any) -> Any:
    """A row's place in the cache, or -1."""
    if len(index) == 0:
        return -1
    word, bit = index[unsigned(row >> 5)], np.uint64(1) << unsigned(row & 31)
    before = np.int64(word >> np.uint64(32)) + _count_ones(word & (bit - np.uint64(1)))
    return before if word & bit else -1


@inline
def _stream_row(
    source: Array, start: Any, out: Array, place: Any, width: int, later: Array, later_start: Any
) -> None:
    done = line = 0
    while (place + done) & 15 and done < width:
        _stream_4(source, start + done, out, place + done)
        done += 4
    while done + 64 <= width:
        _prefetch_once(later, later_start + line)
        line += 64
        for _ in range(4):
            _stream_16(source, start + done, out, place + done)
            done += 16
    while line < width + 63:
        _prefetch_once(later, later_start + min(line, width - 1))
        line += 64
    while done + 16 <= width:
        _stream_16(source, start + done, out, place + done)
        done += 16
    while done < width:
        _stream_4(source, start + done, out, place + done)
        done += 4


@inline
def _copy_row(
    source: Array, start: Any, out: Array, place: Any, width: int, later: Array, later_start: Any
) -> None:
    """The last move overlaps the one before it, so no width needs a loop over bytes."""
    prefetch(later, later_start)
    prefetch(later, later_start + width - 1)
    if width >= 32:
        done = 0
        while done < width - 32:
            prefetch(later, later_start + done + 32)
            _move_32(source, start + done, out, place + done)
            done += 32
        _move_32(source, start + width - 32, out, place + width - 32)
    elif width >= 8:
        for done in (0, min(8, width - 8), min(16, width - 8), width - 8):
            _move_8(source, start + done, out, place + done)
    elif width >= 4:
        for done in (0, width - 4):
            _move_4(source, start + done, out, place + done)
    else:
        for done in (0, width >> 1, width - 1):
            _move_1(source, start + done, out, place + done)


@kernel
def gather(
    rows: Array, cache: Array, index: Array, width: int, wanted: Array, out: Array, streaming: bool
) -> None:
    """`rows`, `cache` and `out` are bytes, `width` a row. `index` is empty without a cache.

    Streaming needs a width that divides by 4, and `out` aligned to 16 bytes.
    """
    ahead = max(1, min(48, _BYTES_AHEAD // width))
    for i in range(len(wanted)):
        row = np.int64(wanted[unsigned(min(i + ahead, len(wanted) - 1))])
        slot = _slot(index, row)
        later, later_start = (rows, row * width) if slot < 0 else (cache, slot * width)
        row = np.int64(wanted[i])
        slot = _slot(index, row)
        source, start = (rows, row * width) if slot < 0 else (cache, slot * width)
        if streaming:
            _stream_row(source, start, out, i * width, width, later, later_start)
        else:
            _copy_row(source, start, out, i * width, width, later, later_start)
    _finish_streaming()


@kernel
def request(address: int, page: int, index: Array, width: int, wanted: Array) -> None:
    """Has the system start reading every uncached row of a mapped file, all at once. Faults
    would read them one after another."""
    for row in wanted:
        if _slot(index, np.int64(row)) < 0:
            start = address + np.int64(row) * width
            _ask_for_pages(start - start % page, start % page + width)
