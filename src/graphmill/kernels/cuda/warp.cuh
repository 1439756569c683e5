// Sums and scans over a warp or a block. Every lane of the warp, or thread of the block, must make
// the call. Shuffles do not order memory: put __syncwarp() between one lane's write and another's read.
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

// Like `each`, but runs on to a multiple of 32, so that a warp stays whole. The body tests i < n.
INLINE Steps each_in_whole_warps(i64 count) { return each((count + WARP - 1) / WARP * WARP); }

template <class T>
INLINE T from_lane(T value, int source) {
    return __shfl_sync(ALL_LANES, value, source);
}

// The sum over each aligned group of LANES lanes, a power of two. All of them get the same bits.
template <int LANES = WARP, class T>
INLINE T warp_sum(T value) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, step);
    }
    return value;
}

template <int LANES = WARP, class T>
INLINE T warp_max(T value) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) {
        T other = __shfl_xor_sync(ALL_LANES, value, step);
        value = other > value ? other : value;
    }
    return value;
}

// The sum of this lane's value and those of the lanes below.
template <class T>
INLINE T warp_running_sum(T value) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        T lower = __shfl_up_sync(ALL_LANES, value, step);
        if (lane() >= step) value += lower;
    }
    return value;
}

// How many lanes below this one have their bit set in a ballot.
INLINE int votes_below(u32 ballot) { return __popc(ballot & ((1u << lane()) - 1)); }

// The sum of the values of the block's lower threads; `total` becomes that of all.
template <class T>
INLINE T block_sum_before(T value, T& total) {
    __shared__ T of_warp[WARP];
    T within = warp_running_sum(value), before = 0;
    __syncthreads();  // an earlier call's readers are done
    if (lane() == WARP - 1) of_warp[threadIdx.x / WARP] = within;
    __syncthreads();
    total = 0;
    for (u32 warp = 0; warp < blockDim.x / WARP; ++warp) {
        if (warp == threadIdx.x / WARP) before = total;
        total += of_warp[warp];
    }
    return before + within - value;
}
