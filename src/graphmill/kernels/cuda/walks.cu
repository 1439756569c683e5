// Random walks, a thread each: the draws of cpu/walks.py, bit for bit. The method is described there.
// Compiled per: INDEX=i32|i64 NODE=i32
#include "random.cuh"

constexpr i64 FULL = 0xFFFFFFFFll;

struct Row {
    i64 start, stop;
    INLINE i64 degree() const { return stop - start; }
};

INLINE bool is_dead_end(const u32* sums, Row row) {
    return row.start == row.stop || (sums && !sums[row.stop - 1]);
}

INLINE i64 propose(const u32* sums, Row row, u64 bits) {
    if (!sums) return row.start + below(bits, row.degree());
    return first_above(sums, row.start, row.stop, below(bits, FULL));
}

INLINE i64 mass(const u32* sums, Row row, i64 arc) {
    return sums ? (i64)sums[arc] - (arc > row.start ? (i64)sums[arc - 1] : 0) : 1;
}

// The arc to `node`, or -1.
INLINE i64 find(const INDEX* indices, Row row, i64 node) {
    i64 arc = first_above(indices, row.start, row.stop, node) - 1;
    return arc >= row.start && indices[arc] == node ? arc : -1;
}

KERNEL fill_starts(u64 stream, i64 first_walk, i64 count, i64* out, i64 walks) {
    int bits = 1;
    while ((1ll << bits) < count) ++bits;
    u64 mask = (1ull << bits) - 1;
    for (i64 i : each(walks)) {
        u64 key = draw(stream, (first_walk + i) / count), place = (first_walk + i) % count;
        do {
            for (int turn = 0; turn < 3; ++turn) {
                u64 salt = draw(key, turn);
                place = (place * (salt | 1) + (salt >> 32)) & mask;
                place ^= place >> ((bits + 1) / 2);
            }
        } while (place >= (u64)count);
        out[i] = place;
    }
}

KERNEL count_visits(const NODE* __restrict__ walks, i64 count, i64 length, i64* counts) {
    for (i64 i : each(count * length)) {
        if (walks[i] >= 0 && walks[i - i % length + 1] >= 0) atomic_add(counts + walks[i], 1);
    }
}

// Takes up to `steps` steps from the first column of `out`, whose rows are `width` long.
KERNEL walk(const i64* __restrict__ indptr, const INDEX* __restrict__ indices,
            const u32* __restrict__ sums, u64 stream, i64 first_walk, NODE* out, i64 walks,
            i64 width, i64 steps) {
    for (i64 i : each(walks)) {
        u64 own = draw(stream, first_walk + i);
        i64 node = out[i * width];
        for (i64 step = 1; step < width; ++step) {
            if (step > steps) node = -1;
            if (node >= 0) {
                Row row = {indptr[node], indptr[node + 1]};
                node = is_dead_end(sums, row) ? -1 : indices[propose(sums, row, draw(own, step))];
            }
            out[i * width + step] = (NODE)node;
        }
    }
}

struct Memory {
    i64 back, near, far, old;
    Row old_row;
    INLINE i64 bias(const INDEX* indices, i64 node) const {
        return node == old ? back : find(indices, old_row, node) >= 0 ? near : far;
    }
};

INLINE i64 scan(const INDEX* indices, const u32* sums, Row row, const Memory& memory, u64 bits) {
    i64 total = 0;
    for (i64 arc = row.start; arc < row.stop; ++arc) {
        total += memory.bias(indices, indices[arc]) * mass(sums, row, arc);
    }
    i64 left = below(bits, total);
    for (i64 arc = row.start;; ++arc) {
        left -= memory.bias(indices, indices[arc]) * mass(sums, row, arc);
        if (left < 0) return indices[arc];
    }
}

INLINE i64 biased_step(const INDEX* indices, const u32* sums, Row row, const Memory& memory,
                       u64 own, i64 step) {
    i64 least = min(memory.near, memory.far), most = max(memory.near, memory.far);
    i64 area = most * (sums ? FULL : row.degree()), way_back = 0;
    if (memory.back > most) {
        i64 arc = find(indices, row, memory.old);
        if (arc >= 0) way_back = (memory.back - most) * mass(sums, row, arc);
    }
    for (i64 trial = 0;; ++trial) {
        u64 bits = draw(own, step + (trial << 32));
        if (trial > 32 + (row.degree() >> 3)) return scan(indices, sums, row, memory, bits);
        if (below(draw(bits, 0), area + way_back) >= area) return memory.old;
        i64 height = row.degree() > 1 ? below(draw(bits, 1), most) : 0;
        i64 node = indices[propose(sums, row, bits)];
        if ((height < least && node != memory.old) || height < memory.bias(indices, node)) {
            return node;
        }
    }
}

KERNEL walk_with_memory(const i64* __restrict__ indptr, const INDEX* __restrict__ indices,
                        const u32* __restrict__ sums, i64 back, i64 near, i64 far, u64 stream,
                        i64 first_walk, NODE* out, i64 walks, i64 width, i64 steps) {
    for (i64 i : each(walks)) {
        u64 own = draw(stream, first_walk + i);
        i64 node = out[i * width];
        Memory memory = {back, near, far, -1, {0, 0}};
        for (i64 step = 1; step < width; ++step) {
            if (step > steps) node = -1;
            if (node >= 0) {
                i64 here = node;
                Row row = {indptr[here], indptr[here + 1]};
                if (is_dead_end(sums, row)) node = -1;
                else if (step == 1) node = indices[propose(sums, row, draw(own, step))];
                else node = biased_step(indices, sums, row, memory, own, step);
                memory.old = here;
                memory.old_row = row;
            }
            out[i * width + step] = (NODE)node;
        }
    }
}
