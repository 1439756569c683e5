"""What kernels need and Numba lacks: a 16-lane float vector, prefetches, atomics, wide products.

Each is a few LLVM instructions. An offset counts elements from the start of a C-contiguous array
of any shape. With NUMBA_BOUNDSCHECK=1, loads, stores and atomics are checked like indexing.
"""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_WORDS = ir.VectorType(_I32, LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(typer)


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _address(context: Any, builder: Any, signature: Any, values: Any, checked_span: int) -> Any:
    """The address of (array, offset), the first two arguments."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    offset = context.cast(builder, values[1], signature.args[1], types.int64)
    if checked_span and context.enable_boundscheck:
        for reached in (offset, builder.add(offset, _I64(checked_span - 1))):
            cgutils.do_boundscheck(context, builder, reached, array.nitems)
    return builder.gep(array.data, [offset])


def _is_contiguous(array: Any, *dtypes: Any) -> bool:
    return (
        isinstance(array, types.Array)
        and array.layout == "C"
        and (not dtypes or array.dtype in dtypes)
    )


# Integers


@_primitive
def unsigned(typing: Any, value: Any) -> Any:
    """An index known not to be negative, which spares Numba's test for wrapping around."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.cast(builder, values[0], signature.args[0], types.uint64)

    return types.uint64(value), emit


@_primitive
def high_product(typing: Any, left: Any, right: Any) -> Any:
    """The upper 64 bits of the product of two uint64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(values[0], wide), builder.zext(values[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), _I64)

    return types.uint64(types.uint64, types.uint64), emit


@_primitive
def select(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A choice without a branch, for conditions that no predictor can learn."""
    kind = typing.unify_types(if_true, if_false)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        chosen = builder.select(*values)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return kind(types.boolean, kind, kind), emit


# Memory


def _prefetcher(for_writing: bool, locality: int = 3) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, checked_span=0)
        address = builder.bitcast(address, cgutils.voidptr_t)
        hints = [_I32(int(for_writing)), _I32(locality), _I32(1)]
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *hints])

    def prefetch(typing: Any, array: Any, offset: Any) -> Any:
        return (types.void(array, offset), emit) if _is_contiguous(array) else None

    return _primitive(prefetch)


# (array, offset): starts loading that cache line. Any offset is safe, in range or not.
prefetch = _prefetcher(for_writing=False)
prefetch_for_write = _prefetcher(for_writing=True)
# For a line that will be read once, and need not stay in the cache. On a Xeon the hint that says so
# made gathers of wide rows take half as long again, so Intel's processors load into L2 instead.
_IS_INTEL = "x86" in binding.get_process_triple() and "znver" not in binding.get_host_cpu_name()
prefetch_once = _prefetcher(for_writing=False, locality=2 if _IS_INTEL else 0)


@_primitive
def atomic_add(typing: Any, array: Any, offset: Any, amount: Any) -> Any:
    """Adds to an integer, and returns what it held before."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, checked_span=1)
        return builder.atomic_rmw("add", address, values[2], "seq_cst")

    return (array.dtype(array, offset, array.dtype), emit) if _is_contiguous(array) else None


@_primitive
def compare_and_swap(typing: Any, array: Any, offset: Any, expected: Any, wanted: Any) -> Any:
    """Writes `wanted` if the integer is `expected`, and returns what it held before."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, checked_span=1)
        return builder.extract_value(builder.cmpxchg(address, values[2], values[3], "seq_cst"), 0)

    kind = array.dtype
    return (kind(array, offset, kind, kind), emit) if _is_contiguous(array) else None


# float16. Without an instruction for it (x86 before F16C, and many VMs), LLVM calls a C runtime
# function that Numba does not link. There we convert by integer arithmetic, to the same bits.

_ROUND_TRIP = """
define void @probe(ptr %half, ptr %full) {
  %old = load half, ptr %half
  %new = load float, ptr %full
  %wide = fpext half %old to float
  %narrow = fptrunc float %new to half
  store float %wide, ptr %full
  store half %narrow, ptr %half
  ret void
}
"""
# The exponents' biases differ by 127 - 15.
_REBIAS = 112 << 23


@functools.cache
def _converts_halves(codegen: Any) -> bool:
    """Asks LLVM, since a processor's name may imply features that are not listed."""
    assembly = codegen._tm.emit_assembly(binding.parse_assembly(_ROUND_TRIP))
    return not re.search(r"__\w*(hfsf|sfhf|h2f|f2h)", assembly)


def _words(value: int) -> Any:
    return _WORDS([value] * LANES)


def _by_range(builder: Any, size: Any, lowest: Any, *ranges: tuple[int, Any]) -> Any:
    """In each lane, the value of the last (start, value) whose start `size` reaches."""
    for start, value in ranges:
        lowest = builder.select(builder.icmp_signed(">=", size, _words(start)), value, lowest)
    return lowest


def _widened(context: Any, builder: Any, shorts: Any) -> Any:
    """The bits of 16 float16, as float32."""
    if _converts_halves(context.codegen()):
        return builder.fpext(builder.bitcast(shorts, _HALVES), _VECTOR)
    bits = builder.zext(shorts, _WORDS)
    size = builder.and_(bits, _words(0x7FFF))
    moved = builder.shl(size, _words(13))
    subnormal = builder.fmul(builder.sitofp(size, _VECTOR), _VECTOR([2.0**-24] * LANES))
    wide = _by_range(
        builder,
        size,
        builder.bitcast(subnormal, _WORDS),
        (0x0400, builder.add(moved, _words(_REBIAS))),
        (0x7C00, _words(0x7F800000)),  # infinity
        (0x7C01, builder.or_(moved, _words(0x7FC00000))),  # NaN
    )
    sign = builder.shl(builder.xor(bits, size), _words(16))
    return builder.bitcast(builder.or_(wide, sign), _VECTOR)


def _narrowed(context: Any, builder: Any, floats: Any) -> Any:
    """The reverse of `_widened`. Rounds to nearest, and ties to even."""
    if _converts_halves(context.codegen()):
        return builder.bitcast(builder.fptrunc(floats, _HALVES), _SHORTS)
    bits = builder.bitcast(floats, _WORDS)
    size = builder.and_(bits, _words(0x7FFFFFFF))
    moved = builder.lshr(size, _words(13))
    # The last place of 0.5 is worth 2^-24, so the sum is rounded as a subnormal float16 is.
    subnormal = builder.fadd(builder.bitcast(size, _VECTOR), _VECTOR([0.5] * LANES))
    normal = builder.add(builder.add(size, _words(0xFFF - _REBIAS)), builder.and_(moved, _words(1)))
    narrow = _by_range(
        builder,
        size,
        builder.bitcast(subnormal, _WORDS),
        (0x38800000, builder.lshr(normal, _words(13))),  # from 2^-14
        (0x47800000, _words(0x7C00)),  # from 2^16: infinity
        (0x7F800001, builder.or_(builder.and_(moved, _words(0x3FF)), _words(0x7E00))),  # NaN
    )
    sign = builder.lshr(builder.xor(bits, size), _words(16))
    return builder.trunc(builder.or_(narrow, sign), _SHORTS)


# Vectors. They take + - * / with each other and with numbers.


@_primitive
def load(typing: Any, array: Any, offset: Any) -> Any:
    """16 floats from a float32 array, or from a uint16 array that holds float16 bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, checked_span=LANES)
        if array.dtype == types.float32:
            return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=4)
        shorts = builder.load(builder.bitcast(address, _SHORTS.as_pointer()), align=2)
        return _widened(context, builder, shorts)

    fits = _is_contiguous(array, types.float32, types.uint16)
    return (_vector(array, offset), emit) if fits else None


@_primitive
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    """The reverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, checked_span=LANES)
        full = array.dtype == types.float32
        lanes = values[2] if full else _narrowed(context, builder, values[2])
        builder.store(lanes, builder.bitcast(address, lanes.type.as_pointer()), align=2)

    fits = _is_contiguous(array, types.float32, types.uint16) and array.mutable
    return (types.void(array, offset, _vector), emit) if fits else None


def _shuffled(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_I32, len(lanes))(lanes))


def _spread(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return _shuffled(builder, first, first, [0] * lanes)


def _as_vector(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if kind == _vector:
        return value
    return _spread(builder, context.cast(builder, value, kind, types.float32))


@_primitive
def splat(typing: Any, number: Any) -> Any:
    """A number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vector(context, builder, number, values[0])

    return _vector(number), emit


@_primitive
def total(typing: Any, value: Any) -> Any:
    """The sum of the lanes, in an order that is the same on every machine."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = values[0]
        for half in (8, 4, 2, 1):
            low = _shuffled(builder, lanes, lanes, list(range(half)))
            lanes = builder.fadd(low, _shuffled(builder, lanes, lanes, list(range(half, 2 * half))))
        return builder.extract_element(lanes, _I32(0))

    return types.float32(_vector), emit


@_primitive
def square_root(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, "llvm.sqrt.v16f32", _VECTOR, list(values))

    return _vector(_vector), emit


def _lanewise(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(signature.args, values, strict=True)
        return combine(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    def lanewise(typing: Any, left: Any, right: Any) -> Any:
        return _vector(left, right), emit

    return _primitive(lanewise)


# A NaN in the first argument comes through both.
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))


def _define_operator(instruction: str, *operators: Any) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda left, right: apply(left, right)) if _vector in (left, right) else None

    for each in operators:
        overload(each, jit_options={"forceinline": True})(choose)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv, operator.itruediv)
