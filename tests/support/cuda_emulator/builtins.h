// What NVRTC gives every kernel, for g++. It includes no header, to compile quickly.

#define __device__
#define __global__ static
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct Index { unsigned x; };
struct Place { Index thread, block, threads, blocks; };
extern "C" {
extern Place place;
void __syncthreads();
unsigned long long exchange(unsigned long long bits, int distance, unsigned mask);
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

static inline long long __shfl_xor_sync(unsigned mask, long long x, int d) { return exchange(x, d, mask); }
static inline int __shfl_xor_sync(unsigned mask, int x, int d) { return (int)exchange(x, d, mask); }
static inline float __shfl_xor_sync(unsigned mask, float x, int d) { return bits_of<float>((int)exchange(bits_of<int>(x), d, mask)); }
static inline double __shfl_xor_sync(unsigned mask, double x, int d) { return bits_of<double>(exchange(bits_of<long long>(x), d, mask)); }

static inline unsigned long long atomicCAS(unsigned long long* at, unsigned long long expected, unsigned long long wanted) {
    const unsigned long long found = *at;
    if (found == expected) *at = wanted;
    return found;
}

#define UNARY(name) extern "C" double name(double) noexcept; extern "C" float name##f(float) noexcept;
#define BINARY(name) extern "C" double name(double, double) noexcept; extern "C" float name##f(float, float) noexcept;
UNARY(fabs) UNARY(floor) UNARY(exp) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos)
UNARY(expm1) UNARY(log2) UNARY(log10)
BINARY(pow) BINARY(fmod) BINARY(copysign) BINARY(atan2)
