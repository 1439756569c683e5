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

// Eight rows of results, with a column per thread.
KERNEL together(const i64* values, i64* out) {
    i64 i = thread_number(), n = thread_count(), value = values[i], total;
    out[i] = warp_sum(value);
    out[n + i] = warp_sum<4>(value);
    out[2 * n + i] = warp_max(value);
    out[3 * n + i] = warp_running_sum(value);
    out[4 * n + i] = votes_below(__ballot_sync(ALL_LANES, value & 1));
    out[5 * n + i] = from_lane(value, 31 - lane());
    out[6 * n + i] = block_sum_before(value, total);
    block_sum_before(total, total);
    out[7 * n + i] = total;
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

KERNEL vectors(const float4* values, f32* out) { out[0] = values[0].w; }

// Each of these is wrong on a card.
KERNEL wrong(i32 how, i32* out) {
    __shared__ i32 passed[WARP];
    if (how == 0 && threadIdx.x > 0) __syncthreads();
    if (how == 1 && lane() < 16) out[0] = warp_sum(1);
    if (how == 2) out[0] = __ballot_sync(0xFFFF, 1);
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
