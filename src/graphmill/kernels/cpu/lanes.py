"""Vector instructions on parts of a vector: a row's last, shorter piece; halves; a bucket's keys.

A table's rows are not padded: at dim 1 or 8, padding would cost more memory than the keys do.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from graphmill.kernels.cpu.primitives import (
    _I32,
    _I64,
    _SHORTS,
    _VECTOR,
    _WORDS,
    LANES,
    _address,
    _call,
    _is_contiguous,
    _narrowed,
    _primitive,
    _shuffled,
    _spread,
    _vector,
    _widened,
    _words,
)


def _piece(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any, str]:
    """For (array, offset, count): the address, whether it is whole, its mask, its type's name."""
    whole = builder.icmp_signed(">=", values[2], _I64(LANES))
    if context.enable_boundscheck:
        last = builder.add(values[1], builder.select(whole, _I64(LANES), values[2]))
        _address(context, builder, signature, [values[0], builder.sub(last, _I64(1))], 1)
    kind, name = (_VECTOR, "f32") if signature.args[0].dtype == types.float32 else (_SHORTS, "i16")
    address = builder.bitcast(_address(context, builder, signature, values, 1), kind.as_pointer())
    count = _spread(builder, builder.trunc(values[2], _I32))
    return address, whole, builder.icmp_signed("<", _WORDS(list(range(LANES))), count), name


@_primitive
def load_some(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Like `load`, but reads at most `count` values. The other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, whole, mask, name = _piece(context, builder, signature, values)
        kind = _VECTOR if name == "f32" else _SHORTS
        lanes = cgutils.alloca_once(builder, kind)
        with builder.if_else(whole) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(builder.load(address, align=2), lanes)
            with some_lanes:
                arguments = [address, _I32(2), mask, kind(None)]
                masked = _call(builder, f"llvm.masked.load.v16{name}.p0", kind, arguments)
                builder.store(masked, lanes)
        found = builder.load(lanes)
        return found if name == "f32" else _widened(context, builder, found)

    fits = _is_contiguous(array, types.float32, types.uint16)
    return (_vector(array, types.int64, types.int64), emit) if fits else None


@_primitive
def store_some(typing: Any, array: Any, offset: Any, count: Any, value: Any) -> Any:
    """Like `store`, but writes at most `count` values."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, whole, mask, name = _piece(context, builder, signature, values)
        lanes = values[3] if name == "f32" else _narrowed(context, builder, values[3])
        with builder.if_else(whole) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(lanes, address, align=2)
            with some_lanes:
                arguments = [lanes, address, _I32(2), mask]
                _call(builder, f"llvm.masked.store.v16{name}.p0", ir.VoidType(), arguments)

    fits = _is_contiguous(array, types.float32, types.uint16) and array.mutable
    return (types.void(array, types.int64, types.int64, _vector), emit) if fits else None


@_primitive
def load_halves(typing: Any, array: Any, low: Any, high: Any) -> Any:
    """Eight floats from each of two offsets. With AVX2 the halves are separate registers anyway."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        half, halves = ir.VectorType(ir.FloatType(), LANES // 2).as_pointer(), []
        for offset in values[1:]:
            address = _address(context, builder, signature, [values[0], offset], LANES // 2)
            halves.append(builder.load(builder.bitcast(address, half), align=4))
        return _shuffled(builder, halves[0], halves[1], list(range(LANES)))

    fits = _is_contiguous(array, types.float32)
    return (_vector(array, types.int64, types.int64), emit) if fits else None


@_primitive
def half_totals(typing: Any, six: Any) -> Any:
    """Lane k is the sum of the low half of the k-th of six vectors, and lane 8 + k of its high
    half. The other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def fold(left: Any, right: Any, first: list[int], second: list[int]) -> Any:
            both = ([*lanes, *(lane + 8 for lane in lanes)] for lanes in (first, second))
            return builder.fadd(*(_shuffled(builder, left, right, lanes) for lanes in both))

        def neighbours(left: Any, right: Any) -> Any:
            return fold(left, right, [0, 2, 16, 18, 4, 6, 20, 22], [1, 3, 17, 19, 5, 7, 21, 23])

        a, b, c, d, e, f = cgutils.unpack_tuple(builder, values[0])
        four = neighbours(neighbours(a, b), neighbours(c, d))
        two = neighbours(neighbours(e, f), _VECTOR(None))
        return fold(four, two, [0, 1, 2, 3, 16, 17, 18, 19], [4, 5, 6, 7, 20, 21, 22, 23])

    return _vector(types.UniTuple(_vector, 6)), emit


@_primitive
def four_totals(typing: Any, four: Any) -> Any:
    """The sum of each of four vectors, in half the instructions of four calls of `total`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def fold(left: Any, right: Any, first: list[int], second: list[int]) -> Any:
            return builder.fadd(*(_shuffled(builder, left, right, at) for at in (first, second)))

        low, high = list(range(8)), list(range(8, 16))
        a, b, c, d = (fold(v, v, low, high) for v in cgutils.unpack_tuple(builder, values[0]))
        woven = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
        paired = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
        halves = fold(fold(a, b, *woven), fold(c, d, *woven), *paired)
        sums = fold(halves, halves, low[:4], low[4:])
        totals = [builder.extract_element(sums, _I32(lane)) for lane in range(4)]
        return context.make_tuple(builder, signature.return_type, totals)

    return types.UniTuple(types.float32, 4)(types.UniTuple(_vector, 4)), emit


def _within_pairs(first: int, second: int) -> Any:
    lanes = [pair + lane for pair in range(0, LANES, 2) for lane in (first, second)]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _shuffled(builder, values[0], values[0], lanes)

    def within_pairs(typing: Any, value: Any) -> Any:
        return _vector(_vector), emit

    return _primitive(within_pairs)


# For eight complex numbers: their two parts exchanged, or one of them in both lanes.
swapped_parts, real_parts, imaginary_parts = (_within_pairs(*x) for x in ((1, 0), (0, 0), (1, 1)))


@_primitive
def store_past_cache(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    """Fills a whole, aligned cache line without reading it first. End with `moves.drain`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, LANES)
        stored = builder.store(values[2], builder.bitcast(address, _VECTOR.as_pointer()), align=64)
        stored.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    fits = _is_contiguous(array, types.float32) and array.mutable
    return (types.void(array, types.int64, _vector), emit) if fits else None


@_primitive
def load_word(typing: Any, array: Any, offset: Any) -> Any:
    """Eight bytes as a uint64, from any offset."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, 8)
        return builder.load(builder.bitcast(address, _I64.as_pointer()), align=1)

    return (types.uint64(array, types.int64), emit) if _is_contiguous(array, types.uint8) else None


@_primitive
def first_equal(typing: Any, array: Any, offset: Any, count: Any, key: Any) -> Any:
    """Where `key` first is among `count` of the eight uint64 at `offset`, or else `count`.

    Written as comparisons, LLVM would turn this into branches that cannot be predicted.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        line, address = ir.VectorType(_I64, 8), _address(context, builder, signature, values, 8)
        held = builder.load(builder.bitcast(address, line.as_pointer()), align=8)
        equal = builder.icmp_unsigned("==", held, _spread(builder, values[3], 8))
        bits = builder.zext(builder.bitcast(equal, ir.IntType(8)), _I64)
        return builder.cttz(builder.or_(bits, builder.shl(_I64(1), values[2])), cgutils.true_bit)

    fits = _is_contiguous(array, types.uint64)
    return (types.int64(array, types.int64, types.int64, types.uint64), emit) if fits else None


@_primitive
def bytes_equal(typing: Any, array: Any, offset: Any, byte: Any) -> Any:
    """A bit for each of the 64 bytes at `offset`, set where it is `byte`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        line = ir.VectorType(ir.IntType(8), 64)
        address = _address(context, builder, signature, values, 64)
        held = builder.load(builder.bitcast(address, line.as_pointer()), align=1)
        wanted = _spread(builder, builder.trunc(values[2], ir.IntType(8)), 64)
        return builder.bitcast(builder.icmp_unsigned("==", held, wanted), _I64)

    fits = _is_contiguous(array, types.uint8)
    return (types.uint64(array, types.int64, types.int64), emit) if fits else None


@_primitive
def rounded_for(typing: Any, array: Any, value: Any, bits: Any) -> Any:
    """`value` as `array` can hold it: finite and, for float16, rounded up or down at random.

    Rounding to nearest would lose every step smaller than half a unit in the last place.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        full, lanes = array.dtype == types.float32, values[1]
        limit = 2.0**127 if full else 65504.0
        for comparison, bound in ((">", limit), ("<", -limit)):
            bounds = _VECTOR([bound] * LANES)
            lanes = builder.select(builder.fcmp_ordered(comparison, lanes, bounds), bounds, lanes)
        if full:
            return lanes
        odd = _WORDS([(2 * lane + 1) * 0x9E3779B1 % 2**31 for lane in range(LANES)])
        noise = builder.mul(_spread(builder, builder.trunc(values[2], _I32)), odd)
        # float32 has 13 more bits of mantissa than float16.
        noise = builder.lshr(noise, _words(32 - 13))
        words = builder.add(builder.bitcast(lanes, _WORDS), noise)
        return builder.bitcast(builder.and_(words, _words(-(1 << 13))), _VECTOR)

    return _vector(array, _vector, types.uint64), emit
