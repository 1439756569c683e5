// Numbers the nodes of many batches by first appearance, whatever order the threads run in.
//
// A key is a node in its low bits and, above them, its batch or, if batches are disjoint, its seed.
// The items of a hop are the batches' nodes so far and then the neighbours just found. Each item
// enters an open-addressed table, where a slot keeps the lowest item that has its key. An item that
// keeps its own slot is new, and a running count of those gives their positions.
//
// Arrays called `starts` tell where each batch's part begins, and end with the total.
// Other arrays may have room for more than those say.
#include "random.cuh"
#include "row_ranges.cuh"

constexpr u32 FREE = 0xFFFFFFFFu;

// The requests of the last nodes of each batch. `times` holds bits, one for each seed, or is null.
KERNEL requests(const i64* nodes, i32 node_bits, const i64* node_starts, const i64* request_starts,
                const u64* streams, i64 batches, const i64* times, i64* request_rows, i64 room) {
    for (i64 i : each(room)) {
        if (i >= request_starts[batches]) {
            ((Request*)request_rows)[i] = {-1};
            continue;
        }
        i64 batch = run_of(request_starts, batches, i);
        i64 at = node_starts[batch + 1] - (request_starts[batch + 1] - i);
        i64 above = nodes[at] >> node_bits, tag = above << node_bits, node = nodes[at] - tag;
        i64 position = at - node_starts[batch];
        u64 stream = draw(draw(streams[batch], node), position);
        i64 limit = times ? times[above] : 0;
        ((Request*)request_rows)[i] = {node, stream, limit, tag, (i32)position, (i32)batch};
    }
}

struct Items {
    const i64 *nodes, *found, *node_starts, *edge_starts;
    i64 batches;

    INLINE i64 known() const { return node_starts[batches]; }
    INLINE i64 count() const { return known() + edge_starts[batches]; }
    INLINE i64 key(i64 item) const { return item < known() ? nodes[item] : found[item - known()]; }
    INLINE i64 batch(i64 item) const {
        return item < known() ? run_of(node_starts, batches, item)
                              : run_of(edge_starts, batches, item - known());
    }
    // The table has two slots per item. A batch starts its searches in a stretch of its own,
    // which fits the GPU's cache where the whole table would not.
    INLINE i64 home(i64 key, i64 batch) const {
        i64 first = node_starts[batch] + edge_starts[batch];
        i64 last = node_starts[batch + 1] + edge_starts[batch + 1];
        return 2 * first + below(mix(key), 2 * (last - first));
    }
    INLINE i64 after(i64 slot) const { return slot + 1 < 2 * count() ? slot + 1 : 0; }
};

// `slots` must be FREE. Each neighbour's slot goes to `slot_of`.
KERNEL enter(const i64* nodes, const i64* found, const i64* node_starts, const i64* edge_starts,
             i64 batches, u32* slots, u32* slot_of) {
    Items items = {nodes, found, node_starts, edge_starts, batches};
    for (i64 item : each(items.count())) {
        i64 key = items.key(item), slot = items.home(key, items.batch(item));
        for (;; slot = items.after(slot)) {
            u32 holder = atomicCAS(slots + slot, FREE, (u32)item);
            if (holder == FREE) break;
            if (items.key(holder) == key) {  // holders change, but only for one with the same key
                if (item < holder) atomicMin(slots + slot, (u32)item);
                break;
            }
        }
        if (item >= items.known()) slot_of[item - items.known()] = (u32)slot;
    }
}

// Turns each neighbour's slot into the first item with its key. `is_new` gets a 0, and then whether
// each is that item.
KERNEL mark(const u32* slots, const i64* node_starts, const i64* edge_starts, i64 batches,
            u32* first_item, i32* is_new) {
    if (thread_number() == 0) is_new[0] = 0;
    for (i64 e : each(edge_starts[batches])) {
        first_item[e] = slots[first_item[e]];
        is_new[e + 1] = first_item[e] == node_starts[batches] + e;
    }
}

// Turns first items into positions, and writes each batch's old and new nodes to `grown`.
// new_before[e] counts the new nodes among the neighbours before e.
KERNEL number(const i64* nodes, const i64* found, const i64* node_starts, const i64* edge_starts,
              i64 batches, const i32* new_before, u32* first_item, i64* grown, i64* grown_starts) {
    Items items = {nodes, found, node_starts, edge_starts, batches};
    for (i64 b : each(batches + 1)) grown_starts[b] = node_starts[b] + new_before[edge_starts[b]];
    for (i64 item : each(items.count())) {
        i64 batch = items.batch(item), known = items.known();
        i64 first = item < known ? item : first_item[item - known];
        i64 in_earlier_batches = new_before[edge_starts[batch]];
        i64 at = first < known ? first + in_earlier_batches
                               : node_starts[batch + 1] + new_before[first - known];
        if (first == item) grown[at] = items.key(item);
        if (item >= known) first_item[item - known] = at - node_starts[batch] - in_earlier_batches;
    }
}

// The positions of the neighbours first..first+count-1, or -1, in a table that only `nodes` entered.
KERNEL look_up(const i64* nodes, const i64* node_starts, const i64* zeros, i64 batches,
               const u32* slots, const i64* edge_starts, i64 first, const i64* found, i64 count,
               i32* positions) {
    Items items = {nodes, nullptr, node_starts, zeros, batches};
    for (i64 e : each(count)) {
        i64 batch = run_of(edge_starts, batches, first + e), slot = items.home(found[e], batch);
        while (slots[slot] != FREE && nodes[slots[slot]] != found[e]) slot = items.after(slot);
        positions[e] = slots[slot] == FREE ? -1 : (i32)(slots[slot] - node_starts[batch]);
    }
}

// Moves a hop's edges into their batches. Batch b's edges begin at batch_starts[b], and this hop's
// come after its first earlier[b]. Its edge index is one block of two rows.
KERNEL place_edges(const i32* sources, const i32* targets, const i64* edge_starts,
                   const i64* batch_starts, const i64* earlier, i64 batches, i64* edge_index) {
    for (i64 e : each(edge_starts[batches])) {
        i64 b = run_of(edge_starts, batches, e), within = earlier[b] + e - edge_starts[b];
        edge_index[2 * batch_starts[b] + within] = sources[e];
        edge_index[batch_starts[b] + batch_starts[b + 1] + within] = targets[e];
    }
}

KERNEL place_column(const i64* values, const i64* edge_starts, const i64* batch_starts,
                    const i64* earlier, i64 batches, i64* column) {
    for (i64 e : each(edge_starts[batches])) {
        i64 b = run_of(edge_starts, batches, e);
        column[batch_starts[b] + earlier[b] + e - edge_starts[b]] = values[e];
    }
}

// Splits keys into nodes and, unless `seed_of` is null, their seeds' positions.
KERNEL unpack(const i64* keys, i32 node_bits, const i64* node_starts, i64 batches, i64* nodes,
              i64* seed_of) {
    for (i64 i : each(node_starts[batches])) {
        nodes[i] = keys[i] & ((1ll << node_bits) - 1);
        i64 first_seed = seed_of ? keys[node_starts[run_of(node_starts, batches, i)]] : 0;
        if (seed_of) seed_of[i] = (keys[i] >> node_bits) - (first_seed >> node_bits);
    }
}
