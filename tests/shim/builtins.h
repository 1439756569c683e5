// The part of CUDA C++ that graphmill's kernels use, with the meanings of NVIDIA's programming guide.
// Whatever is added here must also exist under NVRTC; the compile test holds that.

#define __global__
#define __device__
#define __forceinline__ inline
// One block runs at a time. As on a GPU, it finds whatever the last one left.
#define __shared__ static

#define HERE shim::Site site = {__builtin_FILE(), __builtin_LINE()}

struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

// Barriers and warp functions.

inline void __syncthreads(HERE) { shim::meet_block(site); }
inline void __syncwarp(unsigned mask = 0xFFFFFFFFu, HERE) { shim::exchange(mask, 0, site); }

template <class T> inline T __shfl_sync(unsigned mask, T value, int source, HERE) {
    return shim::value_of<T>(shim::exchange(mask, shim::bits_of(value), site)[source & 31]);
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int flip, HERE) {
    return __shfl_sync(mask, value, threadIdx.x ^ flip, site);
}

// Atomics, for just the types that CUDA has. Others run first, so that races do happen.

#define ATOMIC(name, T, result) \
    inline T name(T* at, T value) { shim::yield(); T old = *at; *at = (result); return old; }
#define INTEGER_ATOMICS(T) \
    ATOMIC(atomicMin, T, value < old ? value : old) ATOMIC(atomicAdd, T, (shim::Bits)old + value) \
    inline T atomicCAS(T* at, T expected, T value) { \
        shim::yield(); T old = *at; if (old == expected) *at = value; return old; \
    }
INTEGER_ATOMICS(int) INTEGER_ATOMICS(unsigned) INTEGER_ATOMICS(unsigned long long)
ATOMIC(atomicAdd, float, old + value) ATOMIC(atomicAdd, double, old + value)

// Loads and stores with cache hints.

template <class T> inline T __ldcg(const T* at) { return *at; }
template <class T> inline void __stcg(T* at, T value) { *at = value; }

// Arithmetic.

#define ORDERED(T) \
    inline T min(T a, T b) { return b < a ? b : a; } \
    inline T max(T a, T b) { return b > a ? b : a; }
ORDERED(int) ORDERED(unsigned) ORDERED(long long) ORDERED(unsigned long long)

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

#define RECAST(name, To, From) inline To name(From value) { return __builtin_bit_cast(To, value); }
RECAST(__float_as_uint, unsigned, float) RECAST(__uint_as_float, float, unsigned)
RECAST(__longlong_as_double, double, long long)

#define UNARY(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept;
#define BINARY(name) \
    extern "C" float name##f(float, float) noexcept; extern "C" double name(double, double) noexcept;
UNARY(sqrt) UNARY(exp) UNARY(log1p) UNARY(fabs) BINARY(fmin) BINARY(fmax) BINARY(pow)
extern "C" int printf(const char*, ...);

#define __expf expf
inline float __fdividef(float a, float b) { return a / b; }
