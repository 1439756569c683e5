// Work by whole warps. Every lane must reach a shuffle, and shuffles do not order memory: put
// __syncwarp() between one lane's write and another's read.
#pragma once
#include "common.cuh"

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFFu;

INLINE int lane() { return threadIdx.x % WARP; }

// `for (i64 i : each_by_warp(n))` gives all lanes of a warp the same numbers. Launch 32 n threads,
// or fewer.
INLINE Steps each_by_warp(i64 count) {
    return {thread_number() / WARP, count, thread_count() / WARP};
}

template <class T>
INLINE T from_lane(T value, int source) {
    return __shfl_sync(ALL_LANES, value, source);
}

// All lanes get the same bits.
template <class T>
INLINE T warp_sum(T value) {
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}
