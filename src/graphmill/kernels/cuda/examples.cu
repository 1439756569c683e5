// Makes examples of tokens or of edges. Unlike on the CPU, a token without company stays in, as an
// example with no inputs, so that the host need not wait to learn how many there are.
// Compiled per: NODE=i32|i64
#include "random.cuh"

KERNEL find_windows(const NODE* __restrict__ tokens, i64 count, i64 window, u64 stream, i32* spans,
                    NODE* targets, i64 slots) {
    for (i64 centre : each(count)) {
        i64 reach = tokens[centre] < 0 ? 0 : 1 + below(draw(stream, centre), window);
        i64 first = centre, stop = centre + 1;
        while (first > 0 && centre - first < reach && tokens[first - 1] >= 0) --first;
        while (stop < count && stop - centre <= reach && tokens[stop] >= 0) ++stop;
        spans[3 * centre] = (i32)first;
        spans[3 * centre + 1] = (i32)centre;
        spans[3 * centre + 2] = (i32)stop;
        for (i64 slot = 0; slot < slots; ++slot) targets[centre * slots + slot] = tokens[centre];
    }
}

KERNEL find_pairs(const NODE* __restrict__ pairs, i64 count, i32* spans, NODE* targets, i64 slots) {
    for (i64 i : each(count)) {
        for (int end = 0; end < 3; ++end) spans[3 * i + end] = (i32)(2 * i + end);
        for (i64 slot = 0; slot < slots; ++slot) targets[i * slots + slot] = pairs[2 * i + 1];
    }
}
