// A new row's values, which depend only on the stream and the key, as in cpu/table_rows.py.
#pragma once
#include "half.cuh"
#include "random.cuh"

INLINE f32 drawn(u64 stream, u64 key, i64 column, f32 low, f32 high) {
    u64 bits = draw(draw(stream, key), column >> 1);
    return low + (high - low) * uniform(column & 1 ? bits << 32 : bits);
}
