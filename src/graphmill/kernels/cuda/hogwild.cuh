// Rows of WIDTH floats that many warps train at once, without locks.
//
// A warp reads a row, works out a step, and adds it atomically, so that no step is lost. But steps
// that were all worked out from the same values overshoot if there are many. So warps count who
// holds each row, and on a crowded one each adds only its share.
#pragma once
#include "warp.cuh"

constexpr int QUADS = (WIDTH / 4 + WARP - 1) / WARP;

INLINE void atomic_add(f32* at, float4 amount) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at), "f"(amount.x),
                 "f"(amount.y), "f"(amount.z), "f"(amount.w) : "memory");
#else
    atomicAdd(at, amount.x), atomicAdd(at + 1, amount.y);
    atomicAdd(at + 2, amount.z), atomicAdd(at + 3, amount.w);
#endif
}

// This lane's share of a row. It bypasses L1, which other multiprocessors' writes never reach.
struct Vector {
    float4 quads[QUADS];

    INLINE void clear() {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) quads[i] = make_float4(0, 0, 0, 0);
    }
    INLINE void load(const f32* row) {
        clear();
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            int quad = lane() + i * WARP;
            if (quad < WIDTH / 4) quads[i] = __ldcg((const float4*)row + quad);
        }
    }
    // Only for a row that no other warp holds.
    INLINE void store(f32* row) const {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            int quad = lane() + i * WARP;
            if (quad < WIDTH / 4) __stcg((float4*)row + quad, quads[i]);
        }
    }
    INLINE void add_to(f32* row, f32 times) const {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            int quad = lane() + i * WARP;
            float4 a = quads[i];
            a = make_float4(times * a.x, times * a.y, times * a.z, times * a.w);
            if (quad < WIDTH / 4) atomic_add(row + 4 * quad, a);
        }
    }
    // Becomes `keep` x itself + `times` x the other.
    INLINE void add(const Vector& other, f32 times, f32 keep = 1) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            quads[i].x = keep * quads[i].x + times * other.quads[i].x;
            quads[i].y = keep * quads[i].y + times * other.quads[i].y;
            quads[i].z = keep * quads[i].z + times * other.quads[i].z;
            quads[i].w = keep * quads[i].w + times * other.quads[i].w;
        }
    }
    INLINE f32 dot(const Vector& other) const {
        f32 sum = 0;
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            float4 a = quads[i], b = other.quads[i];
            sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        }
        return warp_sum(sum);
    }
};

// Adds to a count of the steps under way on a row. Lane 0 gets the count from before.
INLINE i32 count_steps(i32* under_way, i32 steps) {
    return lane() == 0 ? atomicAdd(under_way, steps) : 0;
}

// The share of its step that a warp adds, if lane 0 saw `others` under way, each of which goes
// about `reach` of the way to the row's optimum.
INLINE f32 share_among(i32 others, f32 reach) { return 1 / fmaxf(from_lane(others, 0) * reach, 1); }
