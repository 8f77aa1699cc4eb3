// What NVRTC gives every kernel, for g++. It includes no standard header, to compile quickly.

#define __device__
#define __global__ static
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

#define UNCHECKED __attribute__((no_sanitize("kernel-address")))

struct Index { unsigned x; };
struct Place { Index thread, block, threads, blocks; };
struct Offer { unsigned long long words[3]; };
extern "C" {
extern Place place;
void __syncthreads();
// Waits for the warp, and gives what each lane has offered. That stays valid until the warp next meets.
const Offer* meet(const Offer* own, unsigned mask);
}
#define threadIdx (::place.thread)
#define blockIdx (::place.block)
#define blockDim (::place.threads)
#define gridDim (::place.blocks)

template <class To, class From> static inline To bits_of(From x) { return __builtin_bit_cast(To, x); }
static inline float __int_as_float(int x) { return bits_of<float>(x); }
static inline int __float_as_int(float x) { return bits_of<int>(x); }
static inline double __longlong_as_double(long long x) { return bits_of<double>(x); }
static inline long long opaque(long long x) { return x; }
static inline float from_half(unsigned short x) { return (float)bits_of<_Float16>(x); }
static inline unsigned short to_half(float x) { return bits_of<unsigned short>((_Float16)x); }
static inline unsigned short to_half(double x) { return bits_of<unsigned short>((_Float16)x); }

template <class T> UNCHECKED static T __shfl_sync(unsigned mask, T x, int lane) {
    static_assert(sizeof(T) <= 8);
    Offer own = {};
    __builtin_memcpy(&own, &x, sizeof x);
    __builtin_memcpy(&x, meet(&own, mask) + (lane & 31), sizeof x);
    return x;
}
template <class T> static inline T __shfl_xor_sync(unsigned mask, T x, int distance) {
    return __shfl_sync(mask, x, threadIdx.x ^ distance);
}
UNCHECKED static inline unsigned __ballot_sync(unsigned mask, bool vote) {
    const Offer own = {vote}, *offers = meet(&own, mask);
    unsigned votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= (unsigned)offers[lane].words[0] << lane;
    return votes;
}
static inline void __syncwarp() { __ballot_sync(~0u, false); }

static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
static inline int __ffsll(long long x) { return __builtin_ffsll(x); }
static inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}
// PTX's mma.m8n8k16 for signed bytes. Lane 4 * i + j has the elements from 4 * j on of A's row i and of B's column i,
// and those from 2 * j on of C's row i.
UNCHECKED static void multiply_bytes(int* sums, int of_row, int of_column) {
    const Offer own = {(unsigned)of_row, (unsigned)of_column}, *offers = meet(&own, ~0u);
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 2; i++) {
        const int row = lane / 4, column = lane % 4 * 2 + i;
        for (int j = 0; j < 4; j++) sums[i] = __dp4a(offers[4 * row + j].words[0], offers[4 * column + j].words[1], sums[i]);
    }
}
// Each of the selector's four low nibbles picks one of the eight bytes, by its three low bits.
static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (unsigned)(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}

static inline unsigned long long atomicCAS(unsigned long long* at, unsigned long long expected, unsigned long long wanted) {
    const unsigned long long found = *at;
    if (found == expected) *at = wanted;
    return found;
}

static inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

#include "tensor_cores.h"

#define UNARY(name) extern "C" double name(double) noexcept; extern "C" float name##f(float) noexcept;
#define BINARY(name) extern "C" double name(double, double) noexcept; extern "C" float name##f(float, float) noexcept;
UNARY(fabs) UNARY(floor) UNARY(exp) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos)
UNARY(expm1) UNARY(log2) UNARY(log10)
BINARY(pow) BINARY(fmod) BINARY(copysign) BINARY(atan2)
