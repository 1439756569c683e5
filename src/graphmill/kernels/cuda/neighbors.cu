// Draws arcs uniformly, a thread per arc, so that a hub is spread over the GPU like any other node.
//
// Floyd's algorithm looks sequential: draw j keeps its pick unless that is taken, and then takes
// the top of its range. But a pick is taken exactly if an earlier draw picked the same, or if it is
// the top of an earlier draw that itself gave way. Picks are hashes, so each thread can work that
// out alone, and gets what cpu/neighbors.py gets.
//
// Compiled per: INDEX=i32|i64
#include "random.cuh"
#include "row_ranges.cuh"

// The j-th of `fanout` distinct numbers below `degree`.
INLINE i64 distinct(u64 stream, i64 degree, i64 fanout, i64 j) {
    i64 first_top = degree - fanout, own = below(draw(stream, j), first_top + j + 1);
    for (i64 at = j, pick = own;;) {
        for (i64 earlier = 0; earlier < at; ++earlier) {
            if (below(draw(stream, earlier), first_top + earlier + 1) == pick) return first_top + j;
        }
        if (pick < first_top || pick - first_top >= at) return own;
        at = pick - first_top;
        pick = below(draw(stream, at), first_top + at + 1);
    }
}

// Draws the edges first..first+count-1, where range i's begin at edge_starts[i]. Each gets its
// neighbour's key, or -1 if it has no weight, and the position that drew it; `arcs` may be null.
// Beyond the last edge, keys and arcs are -1 too.
// With `sums`, `arcs` already holds the draws that weighted.cu made.
KERNEL choose(const INDEX* indices, const i64* sums, bool replace, const i64* hidden,
              const i64* request_rows, const i64* range_rows, const i64* edge_starts, i64 ranges,
              i64 first, i64 count, i64* arcs, i64* keys, i32* targets) {
    for (i64 e : each(count)) {
        if (first + e >= edge_starts[ranges]) {
            keys[e] = -1;
            if (arcs) arcs[e] = -1;
            continue;
        }
        i64 number = run_of(edge_starts, ranges, first + e), j = first + e - edge_starts[number];
        RowRange w = ((const RowRange*)range_rows)[number];
        i64 arc = w.start;
        if (sums && !w.takes_all(replace)) {
            arc = arcs[e];
        } else {
            if (w.takes_all(replace)) arc += j;
            else if (replace) arc += below(draw(w.stream, j), w.degree());
            else arc += distinct(w.stream, w.degree(), w.fanout, j);
            for (i64 h = w.first_hidden; h < w.last_hidden; ++h) arc += arc >= hidden[h];
            if (sums && sums[arc] == (arc > w.row_start ? sums[arc - 1] : 0)) arc = -1;
        }
        const Request& request = ((const Request*)request_rows)[w.request];
        keys[e] = arc < 0 ? -1 : request.tag + indices[arc];
        targets[e] = request.position;
        if (arcs) arcs[e] = arc;
    }
}

// Moves the edges that have keys to the front. kept_before[e] counts those before e.
KERNEL compact(const i64* keys, const i32* targets, const i64* arcs, const i64* kept_before,
               i64 count, i64* kept_keys, i32* kept_targets, i64* kept_arcs) {
    for (i64 e : each(count)) {
        if (e >= kept_before[count]) kept_arcs[e] = -1;
        if (keys[e] < 0) continue;
        i64 at = kept_before[e];
        kept_keys[at] = keys[e], kept_targets[at] = targets[e], kept_arcs[at] = arcs[e];
    }
}

// out = values[arcs], widened, where there is an arc.
KERNEL gather(const INDEX* values, const i64* arcs, i64 count, i64* out) {
    for (i64 e : each(count)) {
        if (arcs[e] >= 0) out[e] = values[arcs[e]];
    }
}
