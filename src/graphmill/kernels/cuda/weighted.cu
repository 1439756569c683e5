// Draws arcs in proportion to their weights, a thread per range, as cpu/weighted.py does: a point
// is drawn from the weight that is left, then stepped over the shares that are hidden or taken.
#include "random.cuh"
#include "row_ranges.cuh"

struct Share {
    i64 begin, size;
};

INLINE Share share_of(const i64* sums, i64 arc, i64 row_start) {
    i64 begin = arc > row_start ? sums[arc - 1] : 0;
    return {begin, sums[arc] - begin};
}

// Fills range i's part of `arcs`, with -1 once no weight is left. Ranges that take all their arcs
// are left to neighbors.cu. Without `replace`, `gaps` is scratch of two numbers per arc.
KERNEL choose(const i64* sums, bool replace, const i64* hidden, const i64* range_rows,
              const i64* edge_starts, i64 ranges, i64* gaps, i64* arcs) {
    for (i64 i : each(ranges)) {
        RowRange w = ((const RowRange*)range_rows)[i];
        i64 out = edge_starts[i], count = edge_starts[i + 1] - out;
        if (count == 0 || w.takes_all(replace)) continue;
        i64 base = share_of(sums, w.start, w.row_start).begin, left = sums[w.stop - 1] - base;
        for (i64 h = w.first_hidden; h < w.last_hidden; ++h) {
            left -= share_of(sums, hidden[h], w.row_start).size;
        }
        Share* taken = replace ? nullptr : (Share*)gaps + out;  // in order
        i64 held = 0;
        for (i64 j = 0; j < count; ++j) {
            if (left == 0) {
                arcs[out + j] = -1;
                continue;
            }
            i64 point = base + below(draw(w.stream, j), left), passed = 0;
            for (i64 h = w.first_hidden;; ++h) {
                while (passed < held && taken[passed].begin <= point) point += taken[passed++].size;
                if (h == w.last_hidden) break;
                Share absent = share_of(sums, hidden[h], w.row_start);
                if (absent.begin > point) break;
                point += absent.size;
            }
            i64 arc = first_above(sums, w.start, w.stop - 1, point);
            arcs[out + j] = arc;
            if (!replace) {
                for (i64 later = held++; later > passed; --later) taken[later] = taken[later - 1];
                taken[passed] = share_of(sums, arc, w.row_start);
                left -= taken[passed].size;
            }
        }
    }
}
