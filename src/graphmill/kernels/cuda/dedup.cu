// Sums runs of rows: the gradients of a repeated key, or the rows of a bag.
//
// A thread adds up one column of PIECE consecutive items, in order, so its work is the same however
// long the runs are, a sum is the same on every launch, and a warp's reads are adjacent. Runs inside
// a piece are then complete. Its first and last may go on in other pieces, so they become two items
// of the next level, which is summed likewise until one piece is left.
//
// Compiled per: VALUE=f32|f64 PIECE=32
#include "common.cuh"

// Item i belongs to run_of[i], which never falls. With p = order[i], it adds scales[p] *
// rows[sources[p]]. A null `order` or `sources` is the identity, and null `scales` are ones.
// `ends` and `end_runs` take the next level, and are null at the last.
KERNEL sum_pieces(const VALUE* __restrict__ rows, i64 dim, const i64* __restrict__ order,
                  const i64* __restrict__ sources, const f32* __restrict__ scales,
                  const i64* __restrict__ run_of, i64 count, VALUE* __restrict__ sums,
                  VALUE* __restrict__ ends, i64* __restrict__ end_runs) {
    for (i64 i : each((count + PIECE - 1) / PIECE * dim)) {
        i64 piece = i / dim, column = i - piece * dim;
        i64 start = piece * PIECE, stop = min(start + PIECE, count);
        i64 first_run = run_of[start], run = first_run;
        VALUE sum = 0, first_sum = 0;
#pragma unroll 4
        for (i64 at = start; at < stop; ++at) {
            i64 position = order ? order[at] : at;
            VALUE value = rows[(sources ? sources[position] : position) * dim + column];
            if (run_of[at] != run) {
                if (ends && run == first_run) first_sum = sum;
                else sums[run * dim + column] = sum;
                run = run_of[at], sum = 0;
            }
            sum += scales ? scales[position] * value : value;
        }
        if (!ends) {
            sums[run * dim + column] = sum;
            continue;
        }
        ends[2 * piece * dim + column] = first_sum;
        ends[(2 * piece + 1) * dim + column] = sum;
        if (column == 0) end_runs[2 * piece] = first_run, end_runs[2 * piece + 1] = run;
    }
}
