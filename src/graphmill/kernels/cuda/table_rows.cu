// Creates and gathers a table's rows. Row 0 stays zero, and stands for an absent key.
//
// Compiled per: VALUE=f32|f16 DIM=1|16|37
#include "table_rows.cuh"

KERNEL draw_rows(u64 stream, const u64* keys, const i64* rows, i64 count, f32 scale, VALUE* values) {
    for (i64 i : each(count * DIM)) {
        i64 at = i / DIM, column = i % DIM;
        narrow(drawn(stream, keys[at], column, -scale, scale), values[rows[at] * DIM + column]);
    }
}

constexpr int PIECE = DIM % 4 ? 1 : 4, PIECES = DIM / PIECE;

template <class T>
struct alignas(sizeof(T) * PIECE) Piece {
    T of[PIECE];
};

// Where rows allow it, a thread moves four values with one load and one store.
// Unless `keys` is null, an absent key reads as the row that `draw_rows` will give it.
KERNEL gather(const VALUE* __restrict__ values, const i64* __restrict__ rows, i64 count,
              const u64* __restrict__ keys, u64 stream, f32 scale, f32* out) {
    for (i64 i : each(count * PIECES)) {
        i64 at = i / PIECES, piece = i % PIECES, row = rows[at];
        Piece<VALUE> stored = ((const Piece<VALUE>*)values)[row * PIECES + piece];
        Piece<f32> wide;
#pragma unroll
        for (int j = 0; j < PIECE; ++j) {
            i64 column = piece * PIECE + j;
            if (keys && !row) narrow(drawn(stream, keys[at], column, -scale, scale), stored.of[j]);
            wide.of[j] = widened(stored.of[j]);
        }
        ((Piece<f32>*)out)[i] = wide;
    }
}
