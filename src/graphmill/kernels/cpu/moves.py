"""Instructions for copying rows of any type: plain and streaming moves, and hints."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from graphmill.kernels.cpu.primitives import _I32, _I64, _address, _call, _primitive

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

    return _primitive(move)


move_1, move_4, move_8, move_32 = (_mover(size, False) for size in (1, 4, 8, 32))
stream_4, stream_16 = (_mover(size, True) for size in (4, 16))


@_primitive
def drain(typing: Any) -> Any:
    """Streaming stores are not ordered with others until this."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if context.codegen().magic_tuple()[0].startswith("x86"):
            _call(builder, "llvm.x86.sse.sfence", ir.VoidType(), [])
        else:
            builder.fence("seq_cst")

    return types.void(), emit


@_primitive
def count_ones(typing: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, values: builder.ctpop(values[0])


@_primitive
def ask_for_pages(typing: Any, address: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.inttoptr(values[0], cgutils.voidptr_t)
        _call(builder, "posix_madvise", _I32, [start, values[1], _I32(_WILL_NEED)])

    return types.void(types.int64, types.int64), emit
