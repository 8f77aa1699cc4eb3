// The instructions of tensor cores. Which lane holds what is taken from CUTLASS's layouts (mma_traits_sm80.hpp and
// copy_traits_sm75.hpp), which map a lane and a value to an index by strides, and not from the kernels' own formulas.

UNCHECKED static inline void multiply_tiles(float (&sums)[4], const unsigned (&left)[4], unsigned top, unsigned bottom, bool is_half) {
    Offer own;
    const unsigned words[6] = {left[0], left[1], left[2], left[3], top, bottom};
    __builtin_memcpy(&own, words, sizeof own);
    const Offer* offers = meet(&own, ~0u);
    // The first lane to wake lays the operands out for all: A is [m + 16 k] and B is [n + 8 k].
    static Offer known[32];
    static float a[256], b[128];
    if (__builtin_memcmp(known, offers, sizeof known)) {
        __builtin_memcpy(known, offers, sizeof known);
        for (int lane = 0; lane < 32; lane++) {
            for (int value = 0; value < 12; value++) {
                const unsigned short bits = ((const unsigned short*)&offers[lane])[value];
                const float x = is_half ? (float)__builtin_bit_cast(_Float16, bits) : __builtin_bit_cast(float, bits << 16);
                if (value < 8) a[lane % 4 * 32 + lane / 4 + value % 2 * 16 + value / 2 % 2 * 8 + value / 4 * 128] = x;
                else b[lane % 4 * 16 + lane / 4 + value % 2 * 8 + value / 2 % 2 * 64] = x;
            }
        }
    }
    const int lane = threadIdx.x % 32;
    for (int value = 0; value < 4; value++) {
        const int index = lane % 4 * 32 + lane / 4 + value % 2 * 16 + value / 2 * 8, m = index % 16, n = index / 16;
        double sum = sums[value];
        for (int k = 0; k < 16; k++) sum += (double)a[m + 16 * k] * b[n + 8 * k];
        // The hardware truncates its sums, where other arithmetic rounds.
        sums[value] = sum != sum ? sum : __builtin_bit_cast(double, __builtin_bit_cast(long long, sum) & -(1ll << 29));
    }
}

static inline void mma_f16(float (&sums)[4], const unsigned (&left)[4], unsigned top, unsigned bottom) {
    multiply_tiles(sums, left, top, bottom, true);
}
static inline void mma_bf16(float (&sums)[4], const unsigned (&left)[4], unsigned top, unsigned bottom) {
    multiply_tiles(sums, left, top, bottom, false);
}

// Together the lanes' rows are 256 elements. Reading a row as one aligned piece lets the sanitizer check its address.
UNCHECKED static inline void ldmatrix_x4_trans(unsigned (&squares)[4], const void* row) {
    struct alignas(16) Row { unsigned long long low, high; };
    const Offer own = {((const Row*)row)->low, ((const Row*)row)->high}, *offers = meet(&own, ~0u);
    const int lane = threadIdx.x % 32;
    for (int value = 0; value < 8; value++) {
        const int index = lane % 4 * 16 + lane / 4 + value % 2 * 8 + value / 2 * 64;
        ((unsigned short*)squares)[value] = ((const unsigned short*)&offers[index / 8])[index % 8];
    }
}
