// Products of a few rows, which are bound by reading the right operand. Each of its elements is read once for all rows.

// One thread's sums, of ROWS by COLUMNS. ACROSS neighbouring threads have other columns, and the rest other depths.
template <class Real, int ROWS, int COLUMNS, int ACROSS> struct FewRows {
    static constexpr int WIDTH = COLUMNS * ACROSS;
    Real sums[ROWS * COLUMNS] = {};

    static INLINE i64 first_depth() { return threadIdx.x / ACROSS; }
    static INLINE i64 depth_step() { return blockDim.x / ACROSS; }
    INLINE void add(int row, int column, Real a, Real b) {
        sums[row * COLUMNS + column] = fused(a, b, sums[row * COLUMNS + column]);
    }

    // For any strides. Like the others, it takes where in its operand each row and each column starts.
    template <class L, class R>
    INLINE void add_strided(const L* left, const i64* rows, i64 left_step, const R* right, const i64* columns, i64 right_step, i64 depth) {
        add_outer_products(left, rows, left_step, depth, [&](i64 k) {
            Elements<COLUMNS, R> weights;
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) weights.read_from(c, right + columns[c] + k * right_step);
            return weights;
        });
    }

    // The thread's columns are one packet.
    template <class L, class R>
    INLINE void add_along_columns(const L* left, const i64* rows, i64 left_step, const R* right, const i64* columns, i64 right_step, i64 depth) {
        add_outer_products(left, rows, left_step, depth, [&](i64 k) {
            Floats<COLUMNS, R> weights;
            weights.read_from(right + (u64)columns[0] / COLUMNS * COLUMNS + k * right_step);
            return weights;
        });
    }

    template <class L, class Fetch>
    INLINE void add_outer_products(const L* left, const i64* rows, i64 left_step, i64 depth, Fetch fetch_weights) {
        struct Term { decltype(fetch_weights(0)) weights; Elements<ROWS, L> x; };
        const auto fetch = [&](i64 k) {
            Term term = {fetch_weights(k)};
#pragma unroll
            for (int r = 0; r < ROWS; r++) term.x.read_from(r, left + rows[r] + k * left_step);
            return term;
        };
        // As many as the registers have room for.
        read_ahead<ROWS == 1 ? 4 : 2>(first_depth(), depth, depth_step(), fetch, [&](const Term& term, i64) {
#pragma unroll
            for (int i = 0; i < ROWS * COLUMNS; i++) add(i / COLUMNS, i % COLUMNS, term.x[i / COLUMNS], term.weights[i % COLUMNS]);
        });
    }

    // Both operands are read in packets along the depth.
    template <class L, class R>
    INLINE void add_along_depth(const L* left, const i64* rows, i64, const R* right, const i64* columns, i64, i64 depth) {
        constexpr int DEEP = 16 / sizeof(R);
        struct Weights { Floats<DEEP, R> of[COLUMNS]; };
        const auto fetch = [&](i64 k) {
            Weights weights;
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) weights.of[c].read_from(right + columns[c] + k);
            return weights;
        };
        read_ahead(first_depth() * DEEP, depth, depth_step() * DEEP, fetch, [&](const Weights& weights, i64 k) {
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                Floats<DEEP, L> x;
                x.read_from(left + rows[r] + k);
#pragma unroll
                for (int i = 0; i < DEEP * COLUMNS; i++) add(r, i % COLUMNS, x[i / COLUMNS], weights.of[i % COLUMNS][i / COLUMNS]);
            }
        });
    }

    template <class F> INLINE void add_in_integers(const i32* left, const i64* rows, Blocks<F> right, const i64* columns, i64 depth) {
        struct Weights { typename Blocks<F>::Stored of[COLUMNS]; };
        const auto fetch = [&](i64 run) {
            Weights stored;
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) stored.of[c] = right.stored((u64)columns[c] / RUN + run);
            return stored;
        };
        read_ahead(first_depth(), depth / RUN, depth_step(), fetch, [&](const Weights& stored, i64 run) {
            RunOfWeights weights[COLUMNS];
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) weights[c] = right.decoded(stored.of[c], (u64)columns[c] / RUN + run);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                const RoundedRun x = read_rounded(left + rows[r], run);
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) add_run<F>(sums[r * COLUMNS + c], x, weights[c]);
            }
        });
    }

    template <class F> static INLINE void add_run(float& sum, const RoundedRun& x, const RunOfWeights& weights) {
        constexpr int WORDS = RUN_WORDS / F::GROUPS;
#pragma unroll
        for (int group = 0; group < F::GROUPS; group++) {
            int dot = ROUNDER_BITS;
#pragma unroll
            for (int i = group * WORDS; i < (group + 1) * WORDS; i++) dot = __dp4a(x.codes.at[i], weights.levels.at[i], dot);
            sum = with_group<F>(sum, dot, group, x.numbers, weights.numbers);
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
#pragma unroll 1
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) total += of_warps[warp][element];
    return total;
}
