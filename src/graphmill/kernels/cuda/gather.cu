// Copies chosen rows, of any type, from a cache on the GPU or else from host memory, in one pass.
// A thread moves one word, so a warp reads whole stretches of a row. The cache's index is that of
// cpu/gather.py; without one, every row is read from `rows`.
//
// The host would have to wait to check indices that lie on the GPU, so this does. One that is not
// below `row_count` goes to `bad_index`, and its row gets all bits set: NaN, or -1.
//
// Compiled per: WORD=u8|u32|uint4
#include "common.cuh"

KERNEL gather(const void* rows, i64 row_count, const void* cache, const u64* index,
              i64 words_per_row, const i64* wanted, i64 count, void* out, i64* bad_index) {
    for (i64 i : each(count * words_per_row)) {
        i64 at = i / words_per_row, row = wanted[at], word = i - at * words_per_row;
        if (row < 0 || row >= row_count) {
            u8* bytes = (u8*)((WORD*)out + i);
            for (int byte = 0; byte < (int)sizeof(WORD); ++byte) bytes[byte] = 0xFF;
            if (word == 0) *bad_index = row;
            continue;
        }
        const WORD* from = (const WORD*)rows;
        u64 entry = index ? index[row >> 5] : 0;
        if (entry >> (row & 31) & 1) {
            from = (const WORD*)cache;
            row = (i64)(entry >> 32) + __popc((u32)entry & ((1u << (row & 31)) - 1));
        }
        ((WORD*)out)[i] = from[row * words_per_row + word];
    }
}
