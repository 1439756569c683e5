// Finds the arcs that each request may draw from, by type and time, as cpu/row_ranges.py does.
// Compiled per: TIME=i64|f64
#include "random.cuh"
#include "row_ranges.cuh"

// How many ranges each request has in a graph with edge types. Padding reads as the empty row 0..0.
KERNEL count_types(const i64* indptr, const i32* edge_type, const i64* fanouts,
                   const i64* request_rows, i64 count, i64* ranges) {
    for (i64 i : each(count)) {
        i64 row = ((const Request*)request_rows)[i].row, found = 0;
        for (i64 begin = row < 0 ? 0 : indptr[row], stop = indptr[row + 1]; begin < stop;) {
            i32 kind = edge_type[begin];
            found += fanouts[kind] != 0;
            begin = first_above(edge_type, begin + 1, stop, kind);
        }
        ranges[i] = found;
    }
}

INLINE void as_time(i64 bits, i64& time) { time = bits; }
INLINE void as_time(i64 bits, f64& time) { time = __longlong_as_double(bits); }

// The lowest time of all means that an edge has none.
INLINE bool is_timeless(i64 time) { return time == -0x7FFFFFFFFFFFFFFFll - 1; }
INLINE bool is_timeless(f64 time) { return time == -1.7976931348623157e308; }

// Narrows a range by time, and finds its hidden arcs among those of its batch.
INLINE void narrow(RowRange& w, const Request& request, const TIME* time, bool latest,
                   const i64* hidden, const i64* hidden_starts) {
    if (time) {
        TIME limit;
        as_time(request.limit, limit);
        w.stop = first_above(time, w.start, w.stop, limit);
    }
    i64 first = hidden ? hidden_starts[request.batch] : 0;
    i64 last = hidden ? first_above(hidden, first, hidden_starts[request.batch + 1], w.stop - 1) : 0;
    if (latest && w.fanout >= 0 && w.stop > w.start && !is_timeless(time[w.stop - 1])) {
        i64 begin = w.stop - w.fanout;
        for (i64 h = last; h > first && hidden[h - 1] >= max(begin, w.start); --h) --begin;
        w.start = max(begin, w.start);
    }
    w.first_hidden = first_above(hidden, first, last, w.start - 1);
    w.last_hidden = last;
}

// Writes the ranges, and how many arcs each gives if none is weightless. With edge types, request
// i's ranges begin at range_starts[i]; without, it has range i. `time` is null if it is no limit.
// `arcs` must be zero, which padding leaves it.
KERNEL find(const i64* indptr, const i32* edge_type, const TIME* time, const i64* fanouts,
            bool replace, bool latest, const i64* hidden, const i64* hidden_starts,
            const i64* request_rows, i64 count, const i64* range_starts, i64* range_rows,
            i64* arcs) {
    for (i64 i : each(count)) {
        Request request = ((const Request*)request_rows)[i];
        if (request.row < 0) continue;
        i64 row_start = indptr[request.row], row_stop = indptr[request.row + 1];
        i64 out = edge_type ? range_starts[i] : i, begin = row_start;
        if (edge_type && row_start == row_stop) continue;
        do {
            RowRange w = {row_start, begin, row_stop, request.stream, i, 0, 0, fanouts[0]};
            if (edge_type) {
                i32 kind = edge_type[begin];
                w.stop = first_above(edge_type, begin + 1, row_stop, kind);
                w.stream = draw(request.stream, kind);
                w.fanout = fanouts[kind];
            }
            begin = w.stop;
            if (edge_type && w.fanout == 0) continue;
            narrow(w, request, time, latest, hidden, hidden_starts);
            ((RowRange*)range_rows)[out] = w;
            arcs[out++] = w.takes_all(replace) || w.degree() == 0 ? w.degree() : w.fanout;
        } while (begin < row_stop);
    }
}
