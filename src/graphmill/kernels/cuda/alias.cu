// Draws from an alias table that cpu/alias.py built, with the same bits.
// Compiled per: NODE=i32|i64
#include "random.cuh"

// Draws columns first..stop-1 of `out`. A draw fills `uses` rows, which lie `period` apart.
KERNEL fill_columns(const u32* __restrict__ table, i64 items, u64 stream, NODE* out, i64 rows,
                    i64 width, i64 first, i64 stop, i64 period, i64 uses) {
    i64 columns = stop - first;
    for (i64 row : each(rows)) {
        i64 number = (row / (period * uses) * period + row % period) * columns;
        for (i64 column = 0; column < columns; ++column) {
            u64 bits = draw(stream, number + column);
            i64 bucket = below(bits, items);
            bool stays = (u32)(bits & 0x7FFFFFFF) < table[2 * bucket];
            out[row * width + first + column] = (NODE)(stays ? bucket : (i64)table[2 * bucket + 1]);
        }
    }
}
