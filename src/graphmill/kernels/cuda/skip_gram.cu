// Skip-gram, CBOW and LINE by negative sampling. A warp trains a run of consecutive examples, and
// holds GROUP output rows in registers while a window's inputs pass by, one gradient step each.
//
// Warps share the matrices as hogwild.cuh describes.
// Compiled per: NODE=i32 WIDTH=16|128|320 GROUP=2|6
#include "examples.cuh"
#include "hogwild.cuh"
#include "random.cuh"

constexpr int SCORE_EVERY = 31;
// A step goes about this share of the way to its row's optimum, for each unit of the learning rate.
constexpr f32 REACH = 1;

// Steps under way are counted by a hash of the row's address, so one table serves both matrices.
struct Counts {
    i32* bins;
    i64 size;

    INLINE i32 add(const f32* row, i32 steps) const {
        return count_steps(bins + below((u64)row * 0x9E3779B97F4A7C15ull, size), steps);
    }
};

// Of an example's `slots` targets the first `used` count; a negative equal to the first does not.
// `under_way` starts at 0.
KERNEL train(f32* inputs, f32* outputs, i64 input_stride, i64 output_stride,
             const NODE* __restrict__ tokens, const i32* __restrict__ spans,
             const NODE* __restrict__ targets, i64 examples, i32 slots, i32 used, bool averaged,
             f32 rate, i64 runs, i32* under_way, i64 bins, f64* tally) {
    Counts held = {under_way, bins};
    for (i64 run : each_by_warp(runs)) {
        i64 pairs = 0, scored = 0, begin = examples * run / runs, end = examples * (run + 1) / runs;
        f32 loss = 0;
        for (i64 example = begin; example < end; ++example) {
            Span span = span_of(spans, example);
            if (!span.inputs()) continue;
            const NODE* own = targets + example * slots;
            int count = averaged ? 1 : span.inputs();
            bool scores = (example - begin) % SCORE_EVERY == 0;
            pairs += count;
            scored += scores ? count : 0;

            Vector mean, step, x;
            mean.clear();
            step.clear();
            for (int i = 0; averaged && i < span.inputs(); ++i) {
                const f32* row = inputs + tokens[span.place(i)] * input_stride;
                held.add(row, 1);
                x.load(row);
                mean.add(x, 1.0f / span.inputs());
            }
            for (int slot = 0; slot < used; slot += GROUP) {
                Vector y[GROUP], before[GROUP];
                bool counts[GROUP];
                i32 others[GROUP];
#pragma unroll
                for (int k = 0; k < GROUP; ++k) {
                    counts[k] = slot + k == 0 || (slot + k < used && own[slot + k] != own[0]);
                    y[k].clear();
                    if (counts[k]) {
                        const f32* row = outputs + own[slot + k] * output_stride;
                        others[k] = held.add(row, count);
                        y[k].load(row);
                    }
                    before[k] = y[k];
                }
                for (int i = 0; i < count; ++i) {
                    f32* row = inputs + tokens[span.place(i)] * input_stride;
                    i32 on_input = averaged ? 0 : held.add(row, 1);
                    if (averaged) x = mean;
                    else x.load(row), step.clear();
#pragma unroll
                    for (int k = 0; k < GROUP; ++k) {
                        f32 dot = x.dot(y[k]);
                        f32 coef = counts[k] ? coef_of(dot, slot + k == 0, rate) : 0.0f;
                        if (scores && counts[k]) loss += loss_of(dot, slot + k == 0);
                        step.add(y[k], coef);
                        y[k].add(x, coef);
                    }
                    if (averaged) continue;
                    step.add_to(row, share_among(on_input, REACH * rate));
                    held.add(row, -1);
                }
#pragma unroll
                for (int k = 0; k < GROUP; ++k) {
                    if (!counts[k]) continue;
                    f32* row = outputs + own[slot + k] * output_stride;
                    y[k].add(before[k], -1);
                    y[k].add_to(row, share_among(others[k], REACH * rate));
                    held.add(row, -count);
                }
            }
            for (int i = 0; averaged && i < span.inputs(); ++i) {
                f32* row = inputs + tokens[span.place(i)] * input_stride;
                step.add_to(row, share_among(held.add(row, -1) - 1, REACH * rate));
            }
        }
        if (lane() == 0) add_to_tally(tally, pairs, loss, scored);
    }
}
