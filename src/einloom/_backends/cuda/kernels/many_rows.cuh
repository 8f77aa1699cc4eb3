// Products in tiles of 64 by 64, whose operands pass through shared memory. A block has 256 threads with 16 sums each.

constexpr int SIDE = 64, TEAM = 256, SUMS = SIDE * SIDE / TEAM;

// Where in its operand each of the tile's rows and columns starts.
struct Starts { i64 rows[SIDE], columns[SIDE]; };

constexpr int DEPTHS = 32;  // of floats, at a time
template <class Real> using Panel = Real[DEPTHS][SIDE + 4];  // padded, so that neighbouring depths are in other banks

// An operand of floats. Neighbouring threads read along the axis on which it is contiguous.
template <class E, bool ALONG_DEPTH> struct StridedOperand {
    const E* start;
    i64 step;
    template <class Real> INLINE void fetch(Panel<Real>& panel, const i64* starts, i64 first, i64 end) const {
#pragma unroll
        for (int pass = 0; pass < DEPTHS * SIDE / TEAM; pass++) {
            const int element = pass * TEAM + threadIdx.x;
            const int line = ALONG_DEPTH ? element / 8 % SIDE : element % SIDE;
            const int k = ALONG_DEPTH ? element / (8 * SIDE) * 8 + element % 8 : element / SIDE;
            panel[k][line] = first + k < end ? (Real)read(start + starts[line] + (first + k) * step) : (Real)0;
        }
    }
};

// A quantised operand whose blocks run along the columns, as in the gradient of its product.
template <class F> struct TransposedBlocks {
    Blocks<F> blocks;
    i64 step;
    INLINE void fetch(Panel<float>& panel, const i64* starts, i64 first, i64 end) const {
#pragma unroll
        for (int pass = 0; pass < DEPTHS * SIDE / 4 / TEAM; pass++) {
            const int element = 4 * (pass * TEAM + threadIdx.x), line = element % SIDE, k = element / SIDE;
            Packet<float, 4> weights = {};
            if (first + k < end) weights = blocks.four(starts[line] + (first + k) * step);
            *(Packet<float, 4>*)&panel[k][line] = weights;
        }
    }
};

// A thread has four rows by four columns.
template <class Real> struct alignas(16) FloatTile {
    Starts starts;
    Panel<Real> left, right;

    static INLINE int row(int sum) { return threadIdx.x / 16 * 4 + sum / 4; }
    static INLINE int column(int sum) { return threadIdx.x % 16 * 4 + sum % 4; }

    template <class Left, class Right> INLINE void multiply(Real* results, Left a, Right b, i64 first, i64 end) {
        Real sums[SUMS] = {};
        for (; first < end; first += DEPTHS) {
            a.fetch(left, starts.rows, first, end);
            b.fetch(right, starts.columns, first, end);
            __syncthreads();
#pragma unroll 8
            for (int k = 0; k < DEPTHS; k++) {
                const Packet<Real, 4> xs = load_packet<4>(&left[k][row(0)]), ws = load_packet<4>(&right[k][column(0)]);
#pragma unroll
                for (int sum = 0; sum < SUMS; sum++) sums[sum] = fused(xs.at[sum / 4], ws.at[sum % 4], sums[sum]);
            }
            __syncthreads();
        }
#pragma unroll
        for (int sum = 0; sum < SUMS; sum++) results[sum] = sums[sum];
    }
};

#ifdef __CUDA_ARCH__
// A warp's product of signed bytes, 8 by 16 times 16 by 8, on the tensor cores. Lane `4 * i + j` brings word `j` of row
// `i` and of column `i`, and has the sums of row `i` with the columns `2 * j` and `2 * j + 1`.
INLINE void multiply_bytes(int* sums, i32 of_row, i32 of_column) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(sums[0]), "+r"(sums[1]) : "r"(of_row), "r"(of_column));
}
#endif

// A warp has four by two squares of 8 by 8. Each group's integers are summed exactly, and then scaled.
struct IntegerTile {
    static constexpr int RUNS = TEAM / SIDE;  // at a time
    Starts starts;
    alignas(16) i32 codes[SIDE][RUNS * RUN_WORDS + 4], levels[SIDE][RUNS * RUN_WORDS + 4];  // padded, as a panel is
    RowNumbers of_rows[RUNS][SIDE];
    GroupNumbers of_columns[RUNS][SIDE];

    static INLINE int top() { return threadIdx.x / 128 * 32; }
    static INLINE int side() { return threadIdx.x / 32 % 4 * 16; }
    static INLINE int row(int sum) { return top() + sum / 4 * 8 + threadIdx.x % 32 / 4; }
    static INLINE int column(int sum) { return side() + sum / 2 % 2 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

    template <class F> INLINE void multiply(float* results, const i32* left, Blocks<F> right, i64, i64 depth) {
        const int line = threadIdx.x / RUNS, own = threadIdx.x % RUNS;
        const i64 runs = depth / RUN;
        float sums[SUMS] = {};
        for (i64 first = 0; first < runs; first += RUNS) {
            if (first + own < runs) {
                const RoundedRun x = read_rounded(left + starts.rows[line], first + own);
                const RunOfWeights weights = right.run((u64)starts.columns[line] / RUN + first + own);
                *(Packet<i32, RUN_WORDS>*)&codes[line][own * RUN_WORDS] = x.codes;
                *(Packet<i32, RUN_WORDS>*)&levels[line][own * RUN_WORDS] = weights.levels;
                of_rows[own][line] = x.numbers, of_columns[own][line] = weights.numbers;
            }
            __syncthreads();
            for (int run = 0; run < RUNS && first + run < runs; run++) add_run<F>(sums, run);
            __syncthreads();
        }
#pragma unroll
        for (int sum = 0; sum < SUMS; sum++) results[sum] = sums[sum];
    }

    template <class F> INLINE void add_run(float* sums, int run) const {
        constexpr int HALVES = 2 / F::GROUPS;  // of a run, in a group
#pragma unroll
        for (int sum = 0; sum < SUMS; sum += 2) {
            const i32* of_row = codes[row(sum)] + run * RUN_WORDS + threadIdx.x % 4;
            const i32* of_column = levels[side() + sum / 2 % 2 * 8 + threadIdx.x % 32 / 4] + run * RUN_WORDS + threadIdx.x % 4;
#pragma unroll
            for (int group = 0; group < F::GROUPS; group++) {
                int dots[2] = {ROUNDER_BITS, ROUNDER_BITS};
#pragma unroll
                for (int half = group; half < group + HALVES; half++) multiply_bytes(dots, of_row[4 * half], of_column[4 * half]);
#pragma unroll
                for (int i = sum; i < sum + 2; i++) {
                    sums[i] = with_group<F>(sums[i], dots[i - sum], group, of_rows[run][row(i)], of_columns[run][column(i)]);
                }
            }
        }
    }
};
