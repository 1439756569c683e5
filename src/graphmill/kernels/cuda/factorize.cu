// The steps of cpu/factorize.py, a warp per sample. A warp takes the next free user, and keeps that
// row in registers through all its ratings, so no two warps ever share a user.
//
// Items are updated without locks (Hogwild), and written whole: where warps meet on one, all but
// one lose their step, whereas a sum of stale gradients would overshoot.
// Compiled per: ITEM=i32 WIDTH=16|128|320 ADAPTIVE=true|false
#include "random.cuh"
#include "warp.cuh"

constexpr int QUADS = (WIDTH / 4 + WARP - 1) / WARP;
constexpr int REDRAWS = 8, SCORE_EVERY = 8;

struct SgdRule {
    f32 rate, penalty, with_bias;
};

// A row's weight decay multiplier, and step x error.
struct Move {
    f32 keep, move;
};

// This lane's share of a row's factors, and the row's state: x is its bias, y the sum of its squared
// errors, z the weight of its penalty, w the share of its step that an update holds back.
// It bypasses L1, which other multiprocessors' writes never reach.
struct Row {
    float4 quads[QUADS], state;

    INLINE Row(const f32* factors, const f32* states, i64 row) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            int at = lane() + i * WARP;
            quads[i] = at < WIDTH / 4 ? __ldcg((const float4*)(factors + row * WIDTH) + at)
                                      : make_float4(0, 0, 0, 0);
        }
        state = __ldcg((const float4*)states + row);
    }
    INLINE void store(f32* factors, f32* states, i64 row) const {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            int at = lane() + i * WARP;
            if (at < WIDTH / 4) __stcg((float4*)(factors + row * WIDTH) + at, quads[i]);
        }
        if (lane() == 0) __stcg((float4*)states + row, state);
    }
    INLINE f32 dot(const Row& other) const {
        f32 sum = 0;
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            sum += quads[i].x * other.quads[i].x + quads[i].y * other.quads[i].y;
            sum += quads[i].z * other.quads[i].z + quads[i].w * other.quads[i].w;
        }
        return warp_sum(sum);
    }
    // The factors become keep x themselves - move x the other's.
    INLINE void apply(Move by, const Row& other) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            quads[i].x = by.keep * quads[i].x - by.move * other.quads[i].x;
            quads[i].y = by.keep * quads[i].y - by.move * other.quads[i].y;
            quads[i].z = by.keep * quads[i].z - by.move * other.quads[i].z;
            quads[i].w = by.keep * quads[i].w - by.move * other.quads[i].w;
        }
    }
    INLINE void step(const Row& along, f32 error, SgdRule rule) {
        rule.rate -= rule.rate * state.w;
        f32 size = ADAPTIVE ? rule.rate / sqrtf(state.y) : rule.rate;
        Move by = {1 - size * rule.penalty * state.z, size * error};
        if (ADAPTIVE) {
            state.y += error * error;
            by.move = fmaxf(fminf(by.move, rule.rate), -rule.rate);
        }
        state.x = by.keep * state.x - rule.with_bias * by.move;
        apply(by, along);
    }
};

// Run r is user users[r], with the ratings starts[r]..starts[r + 1]-1, by ascending item. `values`
// is null for clicks. `h` holds the `columns` columns from `first` on. `next` starts at 0.
KERNEL train(f32* w, f32* w_state, f32* h, f32* h_state, i64 first, i64 columns,
             const i64* __restrict__ column_of, const i64* __restrict__ item_at,
             const i64* __restrict__ users, const i64* __restrict__ starts,
             const ITEM* __restrict__ items, const f32* __restrict__ values,
             const i64* __restrict__ order, i64 runs, i64* next, f32 rate, f32 penalty,
             f32 with_bias, u64 stream, f64* tally) {
    SgdRule rule = {rate, penalty, with_bias};
    f64 loss = 0;
    i64 scored = 0;
    while (true) {
        i64 ticket = from_lane(lane() == 0 ? atomic_add(next, 1) : (i64)0, 0);
        if (ticket >= runs) break;
        i64 run = order[ticket], start = starts[run], stop = starts[run + 1];
        u64 own = draw(stream, users[run]);
        // Each begins at a random rating, or all warps would pass through the items together.
        i64 at = start + below(own, stop - start);
        Row user(w, w_state, users[run]);
        for (i64 done = 0; done < stop - start; ++done, at = at + 1 < stop ? at + 1 : start) {
            i64 column = column_of[items[at]] - first;
            Row item(h, h_state, column), old = user;
            if (values) {
                f32 error = user.dot(item) + (user.state.x + item.state.x - values[at]);
                user.step(item, error, rule);
                item.step(old, error, rule);
                loss += error * error, ++scored;
            } else {
                i64 negative = -1;
                for (int attempt = 0; attempt < REDRAWS && negative < 0; ++attempt) {
                    negative = below(draw(own, done * REDRAWS + attempt), columns);
                    i64 drawn = item_at[first + negative];
                    i64 above = first_above(items, start, stop, drawn);
                    if (above > start && items[above - 1] == drawn) negative = -1;
                }
                if (negative < 0) continue;
                Row other(h, h_state, negative), gap = other;
                gap.apply({1, 1}, item);
                f32 margin = item.state.x - other.state.x - user.dot(gap);
                f32 error = 1 / (1 + expf(margin));
                user.step(gap, error, {rate, penalty, 0});
                item.step(old, -error, rule);
                other.step(old, error, rule);
                other.store(h, h_state, negative);
                if (at % SCORE_EVERY == 0) {
                    loss += fmaxf(-margin, 0) + log1pf(expf(-fabsf(margin))), ++scored;
                }
            }
            item.store(h, h_state, column);
            __syncwarp();  // lane 0 wrote states that any lane may read next
        }
        user.store(w, w_state, users[run]);
    }
    if (lane() == 0) atomicAdd(tally, loss), atomicAdd(tally + 1, (f64)scored);
}
