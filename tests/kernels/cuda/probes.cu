// Small kernels that show what the headers, the launcher and the shim do.
// Compiled per: VALUE=f32|i64 FACTOR=3
#include "half.cuh"
#include "random.cuh"
#include "warp.cuh"

KERNEL scale(const VALUE* __restrict__ values, i64 count, VALUE* out) {
    for (i64 i : each(count)) out[i] = FACTOR * values[i];
}

KERNEL scalars(bool flag, i8 tiny, i32 small, u64 large, f32 single, f64 twice, f64* out) {
    if (thread_number() > 0) return;
    out[0] = flag, out[1] = tiny, out[2] = small, out[3] = large >> 40, out[4] = single, out[5] = twice;
}

KERNEL draws(u64 stream, const i64* counts, i64 count, i64* picks, f32* shares) {
    for (i64 i : each(count)) {
        picks[i] = below(draw(stream, i), counts[i]);
        shares[i] = uniform(draw(draw(stream, 0), i));
    }
}

// Three rows of results, with a column per thread.
KERNEL together(const i64* values, i64* out) {
    __shared__ i64 of_thread[1024];
    i64 i = thread_number(), n = thread_count(), value = values[i];
    out[i] = warp_sum(value);
    out[n + i] = from_lane(value, 31 - lane());
    of_thread[threadIdx.x] = value;
    __syncthreads();
    out[2 * n + i] = of_thread[blockDim.x - 1 - threadIdx.x];
}

KERNEL halves(const f32* values, i64 count, f16* narrowed, f32* again) {
    for (i64 i : each(count)) {
        narrow(values[i], narrowed[i]);
        again[i] = widened(narrowed[i]);
    }
}

KERNEL count_up(i64* by_adding, i64* by_swapping, i64* collisions) {
    atomic_add(by_adding, -1);
    for (i64 seen = 0;; atomic_add(collisions, 1)) {
        i64 found = compare_and_swap(by_swapping, seen, seen + 1);
        if (found == seen) break;
        seen = found;
    }
}

// Each of these is wrong on a GPU.
KERNEL wrong(i32 how, i32* out) {
    __shared__ i32 passed[WARP];
    if (how == 0 && threadIdx.x > 0) __syncthreads();
    if (how == 1 && lane() < 16) out[0] = warp_sum(1);
    if (how == 2) out[0] = __shfl_sync(0xFFFF, 1, 0);
    if (how == 3) {
        if (lane() % 2) __syncthreads();
        else __syncthreads();
    }
    if (how == 4) {
        passed[lane()] = 1000 + lane();
        out[lane()] = passed[lane() ^ 1];
    }
    if (how == 5) out[thread_number() + 1] = 0;
}
