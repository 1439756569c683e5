// float16 as a storage type. CUDA's own header is not part of NVRTC, and two conversions suffice.
#pragma once
#include "common.cuh"

struct f16 {
    u16 bits;
};

INLINE f32 widened(f32 value) { return value; }

INLINE f32 widened(f16 value) {
#ifdef __CUDA_ARCH__
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
#else
    return (f32)__builtin_bit_cast(_Float16, value.bits);
#endif
}

// Both round to the nearest, ties to even.
INLINE void narrow(f32 value, f32& out) { out = value; }

INLINE void narrow(f32 value, f16& out) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(value));
#else
    out.bits = __builtin_bit_cast(u16, (_Float16)value);
#endif
}
