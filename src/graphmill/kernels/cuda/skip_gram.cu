// Skip-gram, CBOW and LINE by negative sampling. A warp trains a run of consecutive examples, and
// holds GROUP output rows in registers while a window's inputs pass by, one gradient step each.
//
// Warps share the matrices without locks. Rows are written whole, not added to: where many warps
// meet on a hub, all but one lose their step, whereas a sum of stale steps would overshoot.
// Compiled per: NODE=i32 WIDTH=16|128|320 GROUP=2|6
#include "examples.cuh"

constexpr int QUADS = (WIDTH / 4 + WARP - 1) / WARP;
constexpr int SCORE_EVERY = 31;

// This lane's share of a row. It bypasses L1, which other multiprocessors' writes never reach.
struct Vector {
    float4 quads[QUADS];

    INLINE void clear() {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) quads[i] = make_float4(0, 0, 0, 0);
    }
    INLINE void load(const f32* row) {
        clear();
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            int quad = lane() + i * WARP;
            if (quad < WIDTH / 4) quads[i] = __ldcg((const float4*)row + quad);
        }
    }
    INLINE void store(f32* row) const {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            int quad = lane() + i * WARP;
            if (quad < WIDTH / 4) __stcg((float4*)row + quad, quads[i]);
        }
    }
    INLINE void add(const Vector& other, f32 times) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            quads[i].x += times * other.quads[i].x;
            quads[i].y += times * other.quads[i].y;
            quads[i].z += times * other.quads[i].z;
            quads[i].w += times * other.quads[i].w;
        }
    }
    INLINE f32 dot(const Vector& other) const {
        f32 sum = 0;
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            float4 a = quads[i], b = other.quads[i];
            sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        }
        return warp_sum(sum);
    }
};

// Of an example's `slots` targets the first `used` count; a negative equal to the first does not.
KERNEL train(f32* inputs, f32* outputs, i64 input_stride, i64 output_stride,
             const NODE* __restrict__ tokens, const i32* __restrict__ spans,
             const NODE* __restrict__ targets, i64 examples, i32 slots, i32 used, bool averaged,
             f32 rate, i64 runs, f64* tally) {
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
                x.load(inputs + tokens[span.place(i)] * input_stride);
                mean.add(x, 1.0f / span.inputs());
            }
            for (int slot = 0; slot < used; slot += GROUP) {
                Vector y[GROUP];
                bool counts[GROUP];
#pragma unroll
                for (int k = 0; k < GROUP; ++k) {
                    counts[k] = slot + k == 0 || (slot + k < used && own[slot + k] != own[0]);
                    if (counts[k]) y[k].load(outputs + own[slot + k] * output_stride);
                    else y[k].clear();
                }
                for (int i = 0; i < count; ++i) {
                    f32* row = inputs + tokens[span.place(i)] * input_stride;
                    if (averaged) x = mean;
                    else x.load(row), step = x;
#pragma unroll
                    for (int k = 0; k < GROUP; ++k) {
                        f32 dot = x.dot(y[k]);
                        f32 coef = counts[k] ? coef_of(dot, slot + k == 0, rate) : 0.0f;
                        if (scores && counts[k]) loss += loss_of(dot, slot + k == 0);
                        step.add(y[k], coef);
                        y[k].add(x, coef);
                    }
                    if (!averaged) step.store(row);
                }
#pragma unroll
                for (int k = 0; k < GROUP; ++k) {
                    if (counts[k]) y[k].store(outputs + own[slot + k] * output_stride);
                }
            }
            for (int i = 0; averaged && i < span.inputs(); ++i) {
                f32* row = inputs + tokens[span.place(i)] * input_stride;
                x.load(row);
                x.add(step, 1.0f);
                x.store(row);
            }
        }
        if (lane() == 0) add_to_tally(tally, pairs, loss, scored);
    }
}
