// A hash index from any 64-bit key to a positive row number, by linear probing.
// A slot is a key and its row, read as one 16-byte word. Row 0 marks an empty slot, so no key is
// reserved. The number of slots is a power of two, and at most half of them are used.
#include "random.cuh"

// Unless `absent` is null, the keys without rows go there, in any order, and `absences` counts them.
KERNEL find(const i64* __restrict__ slots, u64 mask, const u64* __restrict__ keys, i64 count,
            i64* rows, u64* absent, i64* absences) {
    for (i64 i : each(count)) {
        u64 key = keys[i], at = mix(key) & mask;
        ulonglong2 slot = ((const ulonglong2*)slots)[at];
        while (slot.y && slot.x != key) {
            at = (at + 1) & mask;
            slot = ((const ulonglong2*)slots)[at];
        }
        rows[i] = (i64)slot.y;
        if (absent && !slot.y) absent[atomic_add(absences, 1)] = key;
    }
}

INLINE void place(i64* slots, u64 mask, i64 key, i64 row) {
    u64 at = mix((u64)key) & mask;
    while (compare_and_swap(slots + 2 * at + 1, 0, row)) at = (at + 1) & mask;
    slots[2 * at] = key;
}

// The keys are distinct and absent, so no thread needs to read another's key.
KERNEL insert(i64* slots, u64 mask, const i64* keys, const i64* rows, i64 count) {
    for (i64 i : each(count)) place(slots, mask, keys[i], rows[i]);
}

// Fills an empty index from another, less the rows that `dropped` marks, if it is given.
KERNEL refill(i64* slots, u64 mask, const i64* old, i64 count, const u8* dropped) {
    for (i64 i : each(count)) {
        i64 row = old[2 * i + 1];
        if (row && !(dropped && dropped[row])) place(slots, mask, old[2 * i], row);
    }
}

// The GPU of each key: its shard, as on the CPU, modulo the number of GPUs.
KERNEL deal(const u64* keys, i64 count, i64 shards, bool by_modulo, i64 gpus, i64* owners) {
    for (i64 i : each(count)) {
        owners[i] = (by_modulo ? (i64)(keys[i] % (u64)shards) : below(draw(keys[i], 0), shards)) % gpus;
    }
}
