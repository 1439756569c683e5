// A training example, as embedding/examples.py has it: the tokens of a span, without its centre.
#pragma once
#include "warp.cuh"

struct Span {
    i32 first, centre, stop;
    INLINE i32 inputs() const { return stop - first - 1; }
    INLINE i32 place(i32 input) const { return first + input + (first + input >= centre); }
};

INLINE Span span_of(const i32* spans, i64 example) {
    return {spans[3 * example], spans[3 * example + 1], spans[3 * example + 2]};
}

INLINE f32 coef_of(f32 dot, bool right, f32 rate) {
    return rate * ((right ? 1.0f : 0.0f) - __fdividef(1.0f, 1.0f + __expf(fminf(-dot, 30.0f))));
}

// NaN and infinity come through.
INLINE f32 loss_of(f32 dot, bool right) {
    f32 wrong = right ? -dot : dot;
    return 0.5f * (wrong + fabsf(wrong)) + log1pf(expf(-fabsf(wrong)));
}

// Adds to the sums (pairs, loss, pairs in that loss).
INLINE void add_to_tally(f64* tally, i64 pairs, f32 loss, i64 scored) {
    atomicAdd(tally, (f64)pairs);
    atomicAdd(tally + 1, (f64)loss);
    atomicAdd(tally + 2, (f64)scored);
}
