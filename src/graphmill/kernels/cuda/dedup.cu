// Sums runs of rows: the gradients of a repeated key, or the rows of a bag. One thread adds up one
// column of one run, in order, so a sum is the same on every launch and a warp's reads are adjacent.
#include "common.cuh"

// Run r is order[bounds[r]..bounds[r + 1]). Position p adds scales[p] * rows[sources[p]].
// A null `order` or `sources` is the identity, and null `scales` are ones.
KERNEL sum_runs(const f32* __restrict__ rows, i64 dim, const i64* order, const i64* sources,
                const f32* scales, const i64* bounds, i64 runs, f32* sums) {
    for (i64 i : each(runs * dim)) {
        i64 run = i / dim, column = i - run * dim, stop = bounds[run + 1];
        f32 sum = 0;
#pragma unroll 4
        for (i64 at = bounds[run]; at < stop; ++at) {
            i64 position = order ? order[at] : at;
            f32 value = rows[(sources ? sources[position] : position) * dim + column];
            sum += scales ? scales[position] * value : value;
        }
        sums[i] = sum;
    }
}
