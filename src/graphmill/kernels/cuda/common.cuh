// What every kernel file begins with: the number types that signatures use, and loops over a grid.
// Grids and blocks have one dimension, and a block is a whole number of warps.
#pragma once

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

INLINE i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE i64 thread_count() { return (i64)gridDim.x * blockDim.x; }

// For range-based loops: at, at + step, ... while below stop.
struct Steps {
    i64 at, stop, step;
    INLINE Steps begin() const { return *this; }
    INLINE Steps end() const { return *this; }
    INLINE bool operator!=(const Steps&) const { return at < stop; }
    INLINE void operator++() { at += step; }
    INLINE i64 operator*() const { return at; }
};

// `for (i64 i : each(n))` shares 0..n-1 among the grid's threads, however many they are.
// Lanes may leave this loop at different turns, so its body must not use warp functions.
INLINE Steps each(i64 count) { return {thread_number(), count, thread_count()}; }

// The first position in start..stop of sorted values that holds more than `limit`.
template <class Value, class Limit>
INLINE i64 first_above(const Value* values, i64 start, i64 stop, Limit limit) {
    while (start < stop) {
        i64 middle = start + ((stop - start) >> 1);
        if (values[middle] <= limit) start = middle + 1;
        else stop = middle;
    }
    return start;
}

// CUDA's 64-bit integer atomics are unsigned; two's complement makes them serve both.
INLINE i64 atomic_add(i64* at, i64 amount) { return (i64)atomicAdd((u64*)at, (u64)amount); }
INLINE i64 compare_and_swap(i64* at, i64 expected, i64 wanted) {
    return (i64)atomicCAS((u64*)at, (u64)expected, (u64)wanted);
}
