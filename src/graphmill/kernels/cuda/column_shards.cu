// Training on a slice of the columns, a warp per example; cpu/column_shards.py describes the method.
// Steps are added atomically, which is safe here because busy rows are damped.
// Compiled per: NODE=i32|i64
#include "examples.cuh"
#include "random.cuh"

INLINE i64 bin_of(i64 row, bool is_output, i64 bins) {
    return below((u64)(2 * row + is_output) * 0x9E3779B97F4A7C15ull, bins);
}

INLINE f32 curvature(f32 coef, f32 rate) { return fabsf(coef) * fmaxf(1.0f - fabsf(coef) / rate, 0.25f); }

INLINE f32 damping(const f32* loads, i64 bin, f32 limit) { return limit / fmaxf(loads[bin], limit); }

// `offsets` counts the pairs before each example, and `base` those before this batch.
KERNEL find_dots(const f32* inputs, const f32* outputs, i64 input_stride, i64 output_stride,
                 i64 width, const NODE* __restrict__ tokens, const i32* __restrict__ spans,
                 const NODE* __restrict__ targets, const i64* __restrict__ offsets, i64 base,
                 i64 examples, i32 slots, bool averaged, f32* dots) {
    for (i64 example : each_by_warp(examples)) {
        Span span = span_of(spans, example);
        f32* own = dots + (offsets[example] - base) * slots;
        for (int slot = 0; slot < slots && span.inputs(); ++slot) {
            const f32* y = outputs + targets[example * slots + slot] * output_stride;
            f32 mean = 0;
            for (int i = 0; i < span.inputs(); ++i) {
                const f32* x = inputs + tokens[span.place(i)] * input_stride;
                f32 sum = 0;
                for (i64 column = lane(); column < width; column += WARP) sum += x[column] * y[column];
                sum = warp_sum(sum);
                mean += sum / span.inputs();
                if (lane() == 0) own[averaged ? slot : i * slots + slot] = averaged ? mean : sum;
            }
        }
    }
}

KERNEL find_coefs(f32* dots, const NODE* __restrict__ tokens, const i32* __restrict__ spans,
                  const NODE* __restrict__ targets, const i64* __restrict__ offsets, i64 base,
                  i64 examples, i32 slots, i32 negatives, bool apart, f32 rate, f32* loads,
                  i64 bins, f64* tally) {
    for (i64 example : each(examples)) {
        Span span = span_of(spans, example);
        if (!span.inputs()) continue;
        const NODE* own = targets + example * slots;
        i64 count = offsets[example + 1] - offsets[example];
        f32* coefs = dots + (offsets[example] - base) * slots;
        f32 loss = 0;
        for (i64 at = 0; at < count * slots; ++at) {
            bool right = at % slots == 0, counts = right || own[at % slots] != own[0];
            if (counts) loss += loss_of(coefs[at], right);
            coefs[at] = counts ? coef_of(coefs[at], right, rate) : 0.0f;
        }
        for (int i = 0; i < span.inputs(); ++i) {
            f32 size = 0;
            for (int slot = 0; slot < slots; ++slot) size += curvature(coefs[i % count * slots + slot], rate);
            atomicAdd(loads + bin_of(tokens[span.place(i)], false, bins), size);
        }
        for (int slot = 0; slot <= negatives; ++slot) {
            f32 size = 0;
            for (i64 i = 0; i < count; ++i) size += curvature(coefs[i * slots + slot], rate);
            atomicAdd(loads + bin_of(own[slot], apart, bins), size);
        }
        add_to_tally(tally, count, loss, count);
    }
}

// Outputs step first, so the inputs' steps see them moved, which differs only at second order.
KERNEL adjust(f32* inputs, f32* outputs, i64 input_stride, i64 output_stride, i64 width,
              const NODE* __restrict__ tokens, const i32* __restrict__ spans,
              const NODE* __restrict__ targets, const i64* __restrict__ offsets, i64 base,
              i64 examples, i32 slots, bool averaged, bool apart, const f32* __restrict__ coefs,
              const f32* __restrict__ loads, i64 bins, f32 limit) {
    for (i64 example : each_by_warp(examples)) {
        Span span = span_of(spans, example);
        const NODE* own = targets + example * slots;
        const f32* coef = coefs + (offsets[example] - base) * slots;
        int pitch = averaged ? 0 : slots;
        for (i64 column = lane(); column < width && span.inputs(); column += WARP) {
            for (int slot = 0; slot < slots; ++slot) {
                f32 step = 0;
                for (int i = 0; i < span.inputs(); ++i) {
                    f32 x = __ldcg(inputs + tokens[span.place(i)] * input_stride + column);
                    step += coef[i * pitch + slot] * x;
                }
                step *= fminf(damping(loads, bin_of(own[slot], apart, bins), limit),
                              damping(loads, bin_of(own[0], apart, bins), limit));
                if (averaged) step /= span.inputs();
                if (step != 0) atomicAdd(outputs + own[slot] * output_stride + column, step);
            }
            for (int i = 0; i < span.inputs(); ++i) {
                i64 row = tokens[span.place(i)];
                f32 step = 0;
                for (int slot = 0; slot < slots; ++slot) {
                    f32 y = __ldcg(outputs + own[slot] * output_stride + column);
                    step += coef[i * pitch + slot] * y;
                }
                step *= damping(loads, bin_of(row, false, bins), limit);
                atomicAdd(inputs + row * input_stride + column, step);
            }
        }
    }
}
