// Elements in memory and in registers, and the elementwise primitives. A 16-bit float is held as a float.
// No header is included, so that NVRTC is all that a user needs.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

#define INLINE __device__ __forceinline__
#define ALL_LANES 0xffffffffu
#define INFINITE __int_as_float(0x7f800000)
#define SILU_FLOOR (-1024)  // as in _ops/elementwise.py

#ifdef __CUDA_ARCH__
INLINE float from_half(unsigned short bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE unsigned short to_half(float x) { unsigned short b; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(b) : "f"(x)); return b; }
INLINE unsigned short to_half(double x) { unsigned short b; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(b) : "d"(x)); return b; }
// NVRTC 13 can crash where it knows a loop's range well enough to narrow the divisions of its counter.
INLINE i64 opaque(i64 x) { asm("" : "+l"(x)); return x; }
#endif

INLINE float from_bfloat(unsigned short bits) { return __int_as_float((int)((unsigned)bits << 16)); }
INLINE unsigned short to_bfloat(float x) {
    unsigned word = (unsigned)__float_as_int(x);
    return (unsigned short)((x != x ? word | 0x400000u : word + 0x7fffu + (word >> 16 & 1u)) >> 16);
}

template <class T> INLINE T load(const T* place) { return *place; }
INLINE float load(const Half* place) { return from_half(place->bits); }
INLINE float load(const BFloat* place) { return from_bfloat(place->bits); }
template <class T> INLINE void store(T* place, T x) { *place = x; }
INLINE void store(Half* place, float x) { place->bits = to_half(x); }
INLINE void store(BFloat* place, float x) { place->bits = to_bfloat(x); }

// N neighbours in one access, whose address must be a multiple of their size. The widest access has 16 bytes.
template <class E, int N> struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Packet { E at[N]; };
template <int N, class E> INLINE Packet<E, N> load_packet(const E* place) { return *(const Packet<E, N>*)place; }

// a * b + c, rounded once. Nothing else is contracted: see COMPILER_OPTIONS.
INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }

INLINE float round_float16(float x) { return from_half(to_half(x)); }
INLINE float round_float16(double x) { return from_half(to_half(x)); }
INLINE float round_bfloat16(float x) { return from_bfloat(to_bfloat(x)); }

#define IS_SIGNED(I) ((I)-1 < (I)1)
template <class I> INLINE I saturate(double x) {
    const I largest = (I)(~0ull >> (64 + IS_SIGNED(I) - 8 * sizeof(I))), least = (I)~largest;
    const double beyond = 2.0 * (double)(largest / 2 + 1);
    return x != x ? (I)0 : x >= beyond ? largest : x <= (double)least ? least : (I)x;
}

// The error record: which check failed, the index, and its allowed range. The first failure stays.
INLINE i64 checked(i64 index, i64 low, i64 high, i64 wrap, i64 number, i64* record) {
    if ((index < low || index > high) && atomicCAS((u64*)record, 0ull, (u64)number) == 0ull) {
        record[1] = index, record[2] = low, record[3] = high;
    }
    return index < 0 ? index + wrap : index;
}
INLINE i64 clamped(i64 index, i64 extent) { return index < 0 ? 0 : index < extent ? index : extent - 1; }

template <class T> INLINE bool op_equal(T a, T b) { return a == b; }
template <class T> INLINE bool op_not_equal(T a, T b) { return a != b; }
template <class T> INLINE bool op_less(T a, T b) { return a < b; }
template <class T> INLINE bool op_less_equal(T a, T b) { return a <= b; }
template <class T> INLINE T op_and(T a, T b) { return a & b; }
template <class T> INLINE T op_or(T a, T b) { return a | b; }
template <class T> INLINE T op_xor(T a, T b) { return a ^ b; }
template <class T> INLINE T op_invert(T x) { return ~x; }
INLINE bool op_invert(bool x) { return !x; }
template <class T> INLINE T op_where(bool condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE T op_maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T op_minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T op_sign(T x) { return x > 0 ? (T)1 : x < 0 ? (T)-1 : x == 0 ? (T)0 : x; }

template <class T> INLINE bool counts_bits(T count) { return (u64)count < 8 * sizeof(T); }
template <class T> INLINE T op_shift_left(T x, T count) { return counts_bits(count) ? (T)((u64)x << count) : (T)0; }
template <class T> INLINE T op_shift_right(T x, T count) { return counts_bits(count) ? x >> count : x < 0 ? -1 : 0; }
template <class T> INLINE bool is_minus_one(T x) { return IS_SIGNED(T) && x == (T)-1; }

// Unsigned arithmetic wraps, where signed overflow is undefined. `U` is wide enough not to be promoted to int.
#define INTEGER_OPERATIONS(T, U)                                                                              \
    INLINE T op_add(T a, T b) { return (T)((U)a + (U)b); }                                                    \
    INLINE T op_subtract(T a, T b) { return (T)((U)a - (U)b); }                                               \
    INLINE T op_multiply(T a, T b) { return (T)((U)a * (U)b); }                                               \
    INLINE T op_negative(T x) { return (T)((U)0 - (U)x); }                                                    \
    INLINE T op_abs(T x) { return x < 0 ? op_negative(x) : x; }                                               \
    INLINE T op_remainder(T a, T b) {                                                                         \
        T rest = b == 0 || is_minus_one(b) ? 0 : a % b;                                                       \
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                                          \
    }                                                                                                         \
    INLINE T op_floor_divide(T a, T b) {                                                                      \
        return b == 0 || is_minus_one(b) ? op_multiply(a, b) : a / b - (T)(a % b != 0 && (a < 0) != (b < 0)); \
    }                                                                                                         \
    INLINE T op_power(T a, T b) {                                                                             \
        if (b < 0 && a != 1 && !is_minus_one(a)) return 0;                                                    \
        T result = 1;                                                                                         \
        for (T bits = b < 0 ? b & 1 : b; bits != 0; bits >>= 1, a = op_multiply(a, a)) {                      \
            if (bits & 1) result = op_multiply(result, a);                                                    \
        }                                                                                                     \
        return result;                                                                                        \
    }
INTEGER_OPERATIONS(i8, u32)
INTEGER_OPERATIONS(i16, u32)
INTEGER_OPERATIONS(i32, u32)
INTEGER_OPERATIONS(i64, u64)
INTEGER_OPERATIONS(u8, u32)
INTEGER_OPERATIONS(u16, u32)
INTEGER_OPERATIONS(u32, u32)
INTEGER_OPERATIONS(u64, u64)

// `F` ends the names of the math library's functions for the type.
#define FLOAT_OPERATIONS(T, F)                                                                                \
    INLINE T op_add(T a, T b) { return a + b; }                                                               \
    INLINE T op_subtract(T a, T b) { return a - b; }                                                          \
    INLINE T op_multiply(T a, T b) { return a * b; }                                                          \
    INLINE T op_divide(T a, T b) { return a / b; }                                                            \
    INLINE T op_negative(T x) { return -x; }                                                                  \
    INLINE T op_scale(T a, T b) { T p = a * b; return p != p && (a == 0 || b == 0) ? (T)0 : p; }              \
    INLINE T op_abs(T x) { return fabs##F(x); }                                                               \
    INLINE T op_floor(T x) { return floor##F(x); }                                                            \
    INLINE T op_copysign(T a, T b) { return copysign##F(a, b); }                                              \
    INLINE T op_power(T a, T b) { return pow##F(a, b); }                                                      \
    INLINE T op_exp(T x) { return exp##F(x); }                                                                \
    INLINE T op_expm1(T x) { return expm1##F(x); }                                                            \
    INLINE T op_log(T x) { return log##F(x); }                                                                \
    INLINE T op_log1p(T x) { return log1p##F(x); }                                                            \
    INLINE T op_log2(T x) { return log2##F(x); }                                                              \
    INLINE T op_log10(T x) { return log10##F(x); }                                                            \
    INLINE T op_sqrt(T x) { return sqrt##F(x); }                                                              \
    INLINE T op_rsqrt(T x) { return 1 / sqrt##F(x); }                                                         \
    INLINE T op_tanh(T x) { return tanh##F(x); }                                                              \
    INLINE T op_erf(T x) { return erf##F(x); }                                                                \
    INLINE T op_sin(T x) { return sin##F(x); }                                                                \
    INLINE T op_cos(T x) { return cos##F(x); }                                                                \
    INLINE T op_atan2(T y, T x) { return atan2##F(y, x); }                                                    \
    INLINE T op_sigmoid(T x) { T decay = exp##F(-fabs##F(x)); return (x < 0 ? decay : (T)1) / (1 + decay); }  \
    INLINE T op_silu(T x) { return (x < SILU_FLOOR ? (T)SILU_FLOOR : x) * op_sigmoid(x); }                    \
    INLINE T op_remainder(T a, T b) {                                                                         \
        T rest = fmod##F(a, b);                                                                               \
        return rest == 0 ? copysign##F((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;                    \
    }                                                                                                         \
    INLINE T op_floor_divide(T a, T b) {                                                                      \
        if (b == 0) return a / b;                                                                             \
        T rest = fmod##F(a, b), quotient = (a - rest) / b - (T)(rest != 0 && (rest < 0) != (b < 0));          \
        T whole = floor##F(quotient);                                                                         \
        return quotient == 0 ? copysign##F((T)0, a / b) : quotient - whole > (T)0.5 ? whole + 1 : whole;      \
    }
FLOAT_OPERATIONS(float, f)
FLOAT_OPERATIONS(double, )

// Threefry-2x32, as in _ops/threefry.py.
INLINE i64 op_random_bits(i64 key, i64 counter) {
    const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    const unsigned low = (unsigned)key, high = (unsigned)((u64)key >> 32);
    const unsigned schedule[3] = {low, high, low ^ high ^ 0x1bd11bdau};
    unsigned a = (unsigned)counter + low, b = (unsigned)((u64)counter >> 32) + high;
#pragma unroll
    for (int group = 1; group <= 5; group++) {
#pragma unroll
        for (int round = 0; round < 4; round++) {
            const int bits = rotations[(group - 1) % 2][round];
            a += b;
            b = (b << bits | b >> (32 - bits)) ^ a;
        }
        a += schedule[group % 3], b += schedule[(group + 1) % 3] + group;
    }
    return (i64)((u64)b << 32 | a);
}

struct Sum { template <class T> INLINE T operator()(T a, T b) const { return op_add(a, b); } };
struct Max { template <class T> INLINE T operator()(T a, T b) const { return op_maximum(a, b); } };
struct Min { template <class T> INLINE T operator()(T a, T b) const { return op_minimum(a, b); } };

template <class T> INLINE T from_lane(T x, int distance) { return __shfl_xor_sync(ALL_LANES, x, distance); }
INLINE bool from_lane(bool x, int distance) { return from_lane((int)x, distance) != 0; }
INLINE u32 from_lane(u32 x, int distance) { return (u32)from_lane((i32)x, distance); }
INLINE u64 from_lane(u64 x, int distance) { return (u64)from_lane((i64)x, distance); }

// These give the result to every thread, and combine in a fixed order.
template <class T, class Combine> INLINE T across_warp(T x, Combine combine) {
    for (int distance = 16; distance > 0; distance /= 2) x = combine(x, from_lane(x, distance));
    return x;
}

template <class T, class Combine> INLINE T across_block(T x, Combine combine) {
    __shared__ T of_warps[32];
    x = across_warp(x, combine);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warps[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) x = combine(x, of_warps[warp]);
    return x;
}

INLINE u64 thread_number() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u64 thread_count() { return (u64)gridDim.x * blockDim.x; }
