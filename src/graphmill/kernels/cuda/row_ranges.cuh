// The records that the sampling kernels pass on. Python holds them as rows of int64.
// One launch serves many batches, whose nodes, requests and edges lie end to end. The host need
// not know how many there are: it gives room for the most that there can be, and the rest is padding.
#pragma once
#include "common.cuh"

// A node that draws in this hop. It holds all that the owner of its row needs.
struct Request {
    i64 row;  // -1 in padding
    u64 stream;
    i64 limit;  // the bits of the latest time allowed
    i64 tag;    // added to a neighbour, this gives its key: see relabel.cu
    i32 position, batch;
};

// The arcs start..stop-1 of one row, of which those in hidden[first_hidden..last_hidden-1] are absent.
struct RowRange {
    i64 row_start, start, stop;
    u64 stream;
    i64 request, first_hidden, last_hidden, fanout;

    INLINE i64 degree() const { return stop - start - (last_hidden - first_hidden); }
    INLINE bool takes_all(bool replace) const { return fanout < 0 || (!replace && fanout >= degree()); }
};

static_assert(sizeof(Request) == 5 * 8 && sizeof(RowRange) == 8 * 8, "as in cuda_draw.py");

// Which of `count` runs holds `item`, where run i begins at starts[i]. Runs may be empty.
INLINE i64 run_of(const i64* starts, i64 count, i64 item) {
    return first_above(starts, 1, count, item) - 1;
}
