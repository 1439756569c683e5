// The part of CUDA C++ that graphmill's kernels use, with the meanings of NVIDIA's programming guide.
// Whatever is added here must also exist under NVRTC; the compile test holds that.

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// One block runs at a time. As on a card, it finds whatever the last one left.
#define __shared__ static

#define HERE shim::Site site = {__builtin_FILE(), __builtin_LINE()}

constexpr int warpSize = 32;

#define VECTORS(name, T) \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(ushort, unsigned short)
struct alignas(16) longlong2 { long long x, y; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };

// Barriers and warp functions.

inline void __syncthreads(HERE) { shim::count_block(false, site); }
inline int __syncthreads_count(int vote, HERE) { return shim::count_block(vote, site); }
inline int __syncthreads_or(int vote, HERE) { return shim::count_block(vote, site) > 0; }
inline int __syncthreads_and(int vote, HERE) { return shim::count_block(!vote, site) == 0; }
inline void __syncwarp(unsigned mask = 0xFFFFFFFFu, HERE) { shim::exchange(mask, 0, site); }
inline void __threadfence() { shim::yield(); }
inline void __threadfence_block() { shim::yield(); }
inline void __trap(HERE) { shim::fail(site, "trap"); }

namespace shim {
inline int lane() { return threadIdx.x % 32; }
template <class T> inline T shuffled(unsigned mask, T value, int source, Site site) {
    return value_of<T>(exchange(mask, bits_of(value), site)[source]);
}
inline unsigned matching(const Bits* values, Bits wanted) {
    unsigned lanes = 0;
    for (int i = 0; i < 32; ++i) lanes |= (unsigned)(values[i] == wanted) << i;
    return lanes;
}
}  // namespace shim

template <class T> inline T __shfl_sync(unsigned mask, T value, int source, int width = 32, HERE) {
    return shim::shuffled(mask, value, (shim::lane() & -width) + (source & (width - 1)), site);
}
template <class T> inline T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32, HERE) {
    int at = shim::lane();
    return shim::shuffled(mask, value, at % width >= (int)by ? at - by : at, site);
}
template <class T> inline T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32, HERE) {
    int at = shim::lane();
    return shim::shuffled(mask, value, at % width + (int)by < width ? at + by : at, site);
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, HERE) {
    int at = shim::lane(), other = at ^ flip;
    return shim::shuffled(mask, value, other < (at & -width) + width ? other : at, site);
}
inline unsigned __ballot_sync(unsigned mask, int vote, HERE) {
    return shim::matching(shim::exchange(mask, vote != 0, site), 1);
}
inline int __any_sync(unsigned mask, int vote, HERE) { return __ballot_sync(mask, vote, site) != 0; }
inline int __all_sync(unsigned mask, int vote, HERE) { return __ballot_sync(mask, !vote, site) == 0; }
template <class T> inline unsigned __match_any_sync(unsigned mask, T value, HERE) {
    return shim::matching(shim::exchange(mask, shim::bits_of(value), site), shim::bits_of(value));
}

// Atomics, for just the types that CUDA has. Others run first, so that races do happen.

#define ATOMIC(name, T, result) \
    inline T name(T* at, T value) { shim::yield(); T old = *at; *at = (result); return old; }
#define INTEGER_ATOMICS(T) \
    ATOMIC(atomicMin, T, value < old ? value : old) ATOMIC(atomicMax, T, value > old ? value : old) \
    ATOMIC(atomicAnd, T, old & value) ATOMIC(atomicOr, T, old | value) ATOMIC(atomicXor, T, old ^ value)
#define WORD_ATOMICS(T) \
    INTEGER_ATOMICS(T) ATOMIC(atomicAdd, T, (shim::Bits)old + value) ATOMIC(atomicExch, T, value) \
    inline T atomicCAS(T* at, T expected, T value) { \
        shim::yield(); T old = *at; if (old == expected) *at = value; return old; \
    }
WORD_ATOMICS(int) WORD_ATOMICS(unsigned) WORD_ATOMICS(unsigned long long) INTEGER_ATOMICS(long long)
ATOMIC(atomicSub, int, old - value) ATOMIC(atomicSub, unsigned, old - value)
ATOMIC(atomicAdd, float, old + value) ATOMIC(atomicAdd, double, old + value)
ATOMIC(atomicExch, float, value)

// Loads and stores with cache hints.

template <class T> inline T __ldg(const T* at) { return *at; }
template <class T> inline T __ldcg(const T* at) { return *at; }
template <class T> inline T __ldcs(const T* at) { return *at; }
template <class T> inline void __stcg(T* at, T value) { *at = value; }
template <class T> inline void __stcs(T* at, T value) { *at = value; }

// Arithmetic.

#define ORDERED(T) \
    inline T min(T a, T b) { return b < a ? b : a; } \
    inline T max(T a, T b) { return b > a ? b : a; }
ORDERED(int) ORDERED(unsigned) ORDERED(long long) ORDERED(unsigned long long)
inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
inline double min(double a, double b) { return __builtin_fmin(a, b); }
inline double max(double a, double b) { return __builtin_fmax(a, b); }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (shim::Bits)a * b >> 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }

#define RECAST(name, To, From) inline To name(From value) { return __builtin_bit_cast(To, value); }
RECAST(__float_as_int, int, float) RECAST(__int_as_float, float, int)
RECAST(__float_as_uint, unsigned, float) RECAST(__uint_as_float, float, unsigned)
RECAST(__double_as_longlong, long long, double) RECAST(__longlong_as_double, double, long long)

#define UNARY(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept;
#define BINARY(name) \
    extern "C" float name##f(float, float) noexcept; extern "C" double name(double, double) noexcept;
UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(tanh)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) UNARY(cos) UNARY(sin)
BINARY(fmin) BINARY(fmax) BINARY(pow) BINARY(copysign)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
extern "C" double ldexp(double, int) noexcept;
extern "C" double frexp(double, int*) noexcept;
extern "C" int printf(const char*, ...);

#define isfinite __builtin_isfinite
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define __expf expf
#define __logf logf
#define __powf powf
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
