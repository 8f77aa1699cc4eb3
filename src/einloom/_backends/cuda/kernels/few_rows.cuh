// Products of a few rows, which are bound by reading the right operand. Each of its elements is read once for all rows.

// One thread's sums, of ROWS by COLUMNS. ACROSS neighbouring threads have other columns, and the rest other depths.
template <class Real, int ROWS, int COLUMNS, int ACROSS> struct FewRows {
    static constexpr int WIDTH = COLUMNS * ACROSS;
    static constexpr int AHEAD = ROWS == 1 ? 2 : 1;  // with one row there are registers to spare for more loads
    Real sums[ROWS * COLUMNS] = {};

    static INLINE i64 first_depth() { return threadIdx.x / ACROSS; }
    static INLINE i64 depth_step() { return blockDim.x / ACROSS; }
    INLINE void add(int row, int column, Real a, Real b) {
        sums[row * COLUMNS + column] = fused(a, b, sums[row * COLUMNS + column]);
    }

    // For any strides. Like the others, it takes where in its operand each row and each column starts.
    template <class L, class R>
    INLINE void add_strided(const L* left, const i64* rows, i64 left_step, const R* right, const i64* columns, i64 right_step, i64 depth) {
#pragma unroll 4
        for (i64 k = first_depth(); k < depth; k += depth_step()) {
            Real weights[COLUMNS];
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) weights[c] = read(right + columns[c] + k * right_step);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                const Real x = read(left + rows[r] + k * left_step);
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) add(r, c, x, weights[c]);
            }
        }
    }

    // The thread's columns are one packet.
    template <class L, class R>
    INLINE void add_along_columns(const L* left, const i64* rows, i64 left_step, const R* right, const i64* columns, i64 right_step, i64 depth) {
#pragma unroll 4 * AHEAD
        for (i64 k = first_depth(); k < depth; k += depth_step()) {
            Floats<COLUMNS, R> weights;
            weights.read_from(right + columns[0] / COLUMNS * COLUMNS + k * right_step);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                const float x = read(left + rows[r] + k * left_step);
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) add(r, c, x, weights[c]);
            }
        }
    }

    // Both operands are read in packets along the depth.
    template <class L, class R>
    INLINE void add_along_depth(const L* left, const i64* rows, i64, const R* right, const i64* columns, i64, i64 depth) {
        constexpr int DEEP = 16 / sizeof(R);
#pragma unroll AHEAD
        for (i64 k = first_depth() * DEEP; k < depth; k += depth_step() * DEEP) {
            Floats<DEEP, R> weights[COLUMNS];
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) weights[c].read_from(right + columns[c] + k);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                Floats<DEEP, L> x;
                x.read_from(left + rows[r] + k);
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
                    for (int i = 0; i < DEEP; i++) add(r, c, x[i], weights[c][i]);
                }
            }
        }
    }

    template <class F> INLINE void add_in_integers(const i32* left, const i64* rows, Blocks<F> right, const i64* columns, i64 depth) {
        constexpr int WORDS = RUN_WORDS / F::GROUPS;
        for (i64 run = first_depth(); run < depth / RUN; run += depth_step()) {
            RunOfWeights weights[COLUMNS];
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) weights[c] = right.run((u64)columns[c] / RUN + run);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                const RoundedRun x = read_rounded(left + rows[r], run);
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
                    for (int group = 0; group < F::GROUPS; group++) {
                        int dot = ROUNDER_BITS;
#pragma unroll
                        for (int i = group * WORDS; i < (group + 1) * WORDS; i++) {
                            dot = __dp4a(x.codes.at[i], weights[c].levels.at[i], dot);
                        }
                        float& sum = sums[r * COLUMNS + c];
                        sum = with_group<F>(sum, dot, group, x.numbers, weights[c].numbers);
                    }
                }
            }
        }
    }

    // Adds up the lanes' sums into the warp's tile, of ROWS by WIDTH. At each exchange a lane hands over half of the
    // sums that it still has, which takes about one shuffle for each sum and not five.
    template <int COUNT = ROWS * COLUMNS, int DISTANCE = 16> INLINE void gather_into(Real* tile, int first = 0) {
        if constexpr (DISTANCE < ACROSS) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                tile[(first + i) / COLUMNS * WIDTH + threadIdx.x % ACROSS * COLUMNS + (first + i) % COLUMNS] = sums[i];
            }
        } else if constexpr (COUNT == 1) {
            sums[0] += from_lane(sums[0], DISTANCE);
            gather_into<1, DISTANCE / 2>(tile, first);
        } else {
            const bool keeps_upper = threadIdx.x & DISTANCE;
#pragma unroll
            for (int i = 0; i < COUNT / 2; i++) {
                const Real lower = sums[i], upper = sums[COUNT / 2 + i];
                sums[i] = (keeps_upper ? upper : lower) + from_lane(keeps_upper ? lower : upper, DISTANCE);
            }
            gather_into<COUNT / 2, DISTANCE / 2>(tile, first + keeps_upper * COUNT / 2);
        }
    }
};

template <class Real, int SIZE> INLINE Real across_tiles(const Real (*of_warps)[SIZE], int element) {
    Real total = of_warps[0][element];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) total += of_warps[warp][element];
    return total;
}
