// The in-table optimisers of cpu/table_steps.py. A warp steps one row, by its summed gradient.
// Rows are distinct, and row 0, an absent key, is skipped.
//
// Compiled per: VALUE=f32|f16
#include "table_rows.cuh"
#include "warp.cuh"

constexpr f32 LARGEST = 1.7014118e38f;
enum Rule { SGD, ADAGRAD, ADAM, FTRL };

INLINE f32 within(f32 value, f32 limit) { return fminf(fmaxf(value, -limit), limit); }

// Stores a finite value. For float16 it is rounded up or down at random, with the CPU's bits.
INLINE void keep(f32 value, u64 stream, i64 column, VALUE& out) {
    if (sizeof(VALUE) == 4) return narrow(within(value, LARGEST), out);
    u32 odd = (2 * (u32)(column & 15) + 1) * 0x9E3779B1u & 0x7FFFFFFFu;
    u32 noise = (u32)draw(stream, column & ~15ll) * odd >> 19;
    narrow(__uint_as_float((__float_as_uint(within(value, 65504.0f)) + noise) & ~0x1FFFu), out);
}

// The numbers a to d follow the rate in the optimiser's `_rule`.
KERNEL step(VALUE* values, i64 dim, f32* state, i64 width, u8* changed, const u64* keys,
            const i64* rows, const f32* sums, i64 count, u64 stream, i32 rule, f32 rate, f32 a,
            f32 b, f32 c, f32 d) {
    for (i64 i : each_by_warp(count)) {
        i64 row = rows[i];
        if (!row) continue;
        VALUE* weights = values + row * dim;
        f32* kept = state + row * width;
        const f32* sum = sums + i * dim;
        f32 decay = rule == FTRL ? 0.0f : a, size = rate, unbias = 1, shared = 0;
        if (rule == ADAGRAD) {
            f32 squares = 0;
            for (i64 j = lane(); j < dim; j += WARP) {
                f32 gradient = sum[j] + decay * widened(weights[j]);
                squares += gradient * gradient;
            }
            shared = fminf(kept[0] + warp_sum(squares) / (f32)dim, LARGEST);
            size = rate / (sqrtf(shared) + b);
        } else if (rule == ADAM) {
            shared = kept[2 * dim] + 1;
            size = (f32)(rate / (1 - pow(1.0 - c, (f64)shared)));
            unbias = (f32)(1 / sqrt(1 - pow(1.0 - d, (f64)shared)));
        }
        __syncwarp();  // every lane has read the row's own number before lane 0 writes it
        if (lane() == 0) {
            changed[row] = 1;
            if (rule == ADAGRAD || rule == ADAM) kept[width - 1] = shared;
        }
        for (i64 j = lane(); j < dim; j += WARP) {
            f32 weight = widened(weights[j]), gradient = sum[j] + decay * weight;
            if (rule == ADAM) {
                kept[j] = (1 - c) * kept[j] + c * gradient;
                kept[dim + j] = fminf((1 - d) * kept[dim + j] + d * gradient * gradient, LARGEST);
                weight -= size * (kept[j] / (sqrtf(kept[dim + j]) * unbias + b));
            } else if (rule == FTRL) {
                f32 before = kept[dim + j], after = fminf(before + gradient * gradient, LARGEST);
                f32 sigma = (sqrtf(after) - sqrtf(before)) / rate;
                f32 linear = within(kept[j] + gradient - sigma * weight, LARGEST);
                kept[j] = linear;
                kept[dim + j] = after;
                weight = (within(linear, b) - linear) / fmaxf((a + sqrtf(after)) / rate + c, 1e-30f);
            } else {
                weight -= size * gradient;
            }
            keep(weight, draw(stream, keys[i]), j, weights[j]);
        }
    }
}

struct Record {
    f64 show, click, slot, weight_sum, vector_sum, has_vector;
};

// `events` holds each key's shows, clicks and slot, which is NaN if none was given.
KERNEL step_click_rule(VALUE* values, i64 dim, f64* state, u8* changed, const u64* keys,
                       const i64* rows, const f32* sums, const f64* events, i64 count, u64 stream,
                       u64 row_stream, f64 rate, f64 start, f32 limit, f64 threshold,
                       f64 show_weight, f64 click_weight, f32 vector_scale) {
    for (i64 i : each_by_warp(count)) {
        i64 row = rows[i];
        if (!row) continue;
        Record record = ((Record*)state)[row];
        VALUE* weights = values + row * dim;
        const f32* sum = sums + i * dim;
        f64 shows = events[3 * i], scale = shows != 0 ? 1 / fmax(shows, 1e-12) : 1.0;
        record.show += shows;
        record.click += events[3 * i + 1];
        f64 score = show_weight * (record.show - record.click) + click_weight * record.click;
        bool has_vector = record.has_vector != 0, due = !has_vector && score >= threshold;
        f32 size = (f32)(rate * sqrt(start / (start + record.vector_sum)) * scale), squares = 0;
        u64 rounding = draw(stream, keys[i]);
        for (i64 j = 1 + lane(); j < dim; j += WARP) {
            if (due) narrow(drawn(row_stream, keys[i], j - 1, 0, vector_scale), weights[j]);
            if (!has_vector) continue;
            squares += sum[j] * sum[j];
            keep(within(widened(weights[j]) - size * sum[j], limit), rounding, j - 1, weights[j]);
        }
        squares = warp_sum(squares);
        __syncwarp();  // every lane has read the record before lane 0 writes it
        if (lane() == 0) {
            f64 gradient = sum[0] * scale;
            f64 moved = widened(weights[0]) - rate * sqrt(start / (start + record.weight_sum)) * gradient;
            keep(within((f32)moved, limit), rounding, dim, weights[0]);
            record.weight_sum = fmin(record.weight_sum + gradient * gradient, (f64)LARGEST);
            f64 grown = record.vector_sum + squares * scale * scale / (f64)(dim - 1);
            record.vector_sum = fmin(grown, (f64)LARGEST);
            record.has_vector = has_vector || due;
            if (events[3 * i + 2] == events[3 * i + 2]) record.slot = events[3 * i + 2];
            ((Record*)state)[row] = record;
            changed[row] = 1;
        }
    }
}
