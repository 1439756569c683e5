// Random draws by hashing a stream and a draw number: the arithmetic of cpu/random.py, bit for bit.
#pragma once
#include "common.cuh"

INLINE u64 mix(u64 bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}

// 64 random bits, which are themselves a stream.
INLINE u64 draw(u64 stream, u64 number) {
    return mix(stream + (number + 1) * 0x9E3779B97F4A7C15ull);
}

// In 0..count-1, uniform to within count / 2^64.
INLINE i64 below(u64 bits, i64 count) { return (i64)__umul64hi(bits, (u64)count); }

// In [0, 1).
INLINE f32 uniform(u64 bits) { return (f32)(i32)(bits >> 40) * (1.0f / 16777216.0f); }
