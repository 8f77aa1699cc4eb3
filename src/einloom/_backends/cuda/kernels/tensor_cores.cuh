// Products of float32 rows and 16-bit matrices on tensor cores, from compute capability 8.0.
//
// A warp multiplies [16, 16] by [16, 8]. Lane 4 * r + c holds, in pairs of neighbours along the second axis:
//   of the left operand   [r][2c], [r + 8][2c], [r][2c + 8] and [r + 8][2c + 8]
//   of the result         [r][2c] and [r + 8][2c]

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define HAS_TENSOR_CORES

#ifdef __CUDA_ARCH__
#define MULTIPLY_TILES(name, type)                                                                        \
    INLINE void name(float (&sums)[4], const u32 (&left)[4], u32 top, u32 bottom) {                       \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                       \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                         \
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(top), "r"(bottom));    \
    }
MULTIPLY_TILES(mma_f16, "f16")
MULTIPLY_TILES(mma_bf16, "bf16")

// Four transposed squares of 8 by 8 from shared memory. Each lane names one of their rows.
INLINE void ldmatrix_x4_trans(u32 (&squares)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(squares[0]), "=r"(squares[1]), "=r"(squares[2]), "=r"(squares[3])
                 : "r"((u32)__cvta_generic_to_shared(row))
                 : "memory");
}
#endif

// A float is a sum of TERMS 16-bit ones, which are multiplied one after another. So it loses nothing to speak of.
template <class E> struct Narrow;

// Two terms have 22 bits, but little range: a caller scales its largest number to about HEADROOM.
template <> struct Narrow<Half> {
    static constexpr int TERMS = 2;
    static constexpr float HEADROOM = 16384;
    static INLINE u32 take_pair(float& low, float& high) {
        const u16 of_low = to_half(low), of_high = to_half(high);
        low -= from_half(of_low), high -= from_half(of_high);
        return (u32)of_high << 16 | of_low;
    }
    static INLINE void multiply(float (&sums)[4], const u32 (&left)[4], u32 top, u32 bottom) { mma_f16(sums, left, top, bottom); }
};

// Three terms are exact.
template <> struct Narrow<BFloat> {
    static constexpr int TERMS = 3;
    static constexpr float HEADROOM = 1;
    static INLINE u32 take_pair(float& low, float& high) {
        const u32 of_low = (u32)__float_as_int(low) & 0xffff0000u, of_high = (u32)__float_as_int(high) & 0xffff0000u;
        low -= __int_as_float(of_low), high -= __int_as_float(of_high);
        return of_high | of_low >> 16;
    }
    static INLINE void multiply(float (&sums)[4], const u32 (&left)[4], u32 top, u32 bottom) { mma_bf16(sums, left, top, bottom); }
};

// The power of two that brings a magnitude to HEADROOM or just above.
template <class E> INLINE float scale_into_range(float magnitude) {
    const int exponent = (__float_as_int(Narrow<E>::HEADROOM) >> 23) + 127 - (__float_as_int(magnitude) >> 23 & 255);
    return __int_as_float(op_minimum(op_maximum(exponent, 1), 253) << 23);
}

// A left operand.
template <class E> struct LeftTile {
    u32 terms[Narrow<E>::TERMS][4];

    INLINE void set_pair(int pair, float low, float high) {
#pragma unroll
        for (int term = 0; term < Narrow<E>::TERMS; term++) terms[term][pair] = Narrow<E>::take_pair(low, high);
    }

    // Adds its product with the 16 by 16 square at `corner`, in shared memory, to two results side by side.
    template <int STRIDE> INLINE void multiply(const E* corner, float (&first)[4], float (&second)[4]) const {
        const int lane = threadIdx.x % 32;
        u32 right[4];
        ldmatrix_x4_trans(right, corner + lane % 16 * STRIDE + lane / 16 * 8);
#pragma unroll
        for (int term = Narrow<E>::TERMS - 1; term >= 0; term--) {
            Narrow<E>::multiply(first, terms[term], right[0], right[1]);
            Narrow<E>::multiply(second, terms[term], right[2], right[3]);
        }
    }
};

// Over the four lanes that hold one row.
template <class Combine> INLINE float across_row(float x, Combine combine) {
    x = combine(x, from_lane(x, 1));
    return combine(x, from_lane(x, 2));
}
#endif
