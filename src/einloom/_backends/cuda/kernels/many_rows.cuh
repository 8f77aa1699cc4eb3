// Products in tiles of 64 by 64, whose operands pass through shared memory. A block has 256 threads with 16 sums each.

constexpr int SIDE = 64, TEAM = 256, SUMS = SIDE * SIDE / TEAM;

// Where in its operand each of the tile's rows and columns starts.
struct Starts { i64 rows[SIDE], columns[SIDE]; };

constexpr int DEPTHS = 32, SHARE = DEPTHS * SIDE / TEAM;  // of floats at a time, and how many each thread moves

// How an operand of floats is contiguous, and so which of its elements neighbouring threads read.
enum Order { ACROSS_DEPTH, ALONG_DEPTH, IN_PACKETS };  // the last is along the depth too, 16 bytes at a time

template <class E, Order ORDER> struct StridedOperand {
    const E* start;
    i64 step;

    static INLINE int line(int i) {
        return ORDER == IN_PACKETS ? threadIdx.x / 4 : ORDER == ALONG_DEPTH ? threadIdx.x / 8 + i % 2 * 32 : threadIdx.x % SIDE;
    }
    static INLINE int depth(int i) {
        return ORDER == IN_PACKETS ? threadIdx.x % 4 * 8 + i : ORDER == ALONG_DEPTH ? threadIdx.x % 8 + i / 2 * 8 : threadIdx.x / SIDE + i * 4;
    }

    // What lies beyond the end is read from just before it, and becomes zero in `put`.
    INLINE auto fetch(const i64* starts, i64 first, i64 end) const {
        if constexpr (ORDER == IN_PACKETS) {
            return read_packet<SHARE>(start + starts[line(0)] + op_minimum(first + depth(0), end - SHARE));
        } else {
            Elements<SHARE, E> own;
#pragma unroll
            for (int i = 0; i < SHARE; i++) own.read_from(i, start + starts[line(i)] + op_minimum(first + depth(i), end - 1) * step);
            return own;
        }
    }

    template <class Panel, class Fetched> INLINE void put(Panel& panel, const Fetched& own, const i64*, i64 first, i64 end) const {
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const bool is_inside = first + depth(ORDER == IN_PACKETS ? 0 : i) < end;
            panel.set(line(i), depth(i), is_inside ? own.at[i] : E{});
        }
    }
};

// A quantised operand whose blocks run along the columns, as in the gradient of its product.
template <class F> struct TransposedBlocks {
    Blocks<F> blocks;
    i64 step;

    INLINE bool fetch(const i64*, i64, i64) const { return false; }  // decoding would wait for the loads anyway

    template <class Panel> INLINE void put(Panel& panel, bool, const i64* starts, i64 first, i64 end) const {
#pragma unroll
        for (int pass = 0; pass < SHARE / 4; pass++) {
            const int element = 4 * (pass * TEAM + threadIdx.x), line = element % SIDE, k = element / SIDE;
            const Packet<float, 4> weights = blocks.four(starts[line] + op_minimum(first + k, end - 1) * step);
#pragma unroll
            for (int i = 0; i < 4; i++) panel.set(line + i, k, first + k < end ? weights.at[i] : 0.f);
        }
    }
};

// Brings both operands into a tile's panels, a few depths at a time, and has the tile add their product.
template <class Tile, class Real, class Left, class Right>
INLINE void multiply_floats(Tile& tile, Real* results, Left left, Right right, i64 first, i64 end) {
    struct Fetched { decltype(left.fetch(nullptr, 0, 0)) of_left; decltype(right.fetch(nullptr, 0, 0)) of_right; };
    const Starts& starts = tile.starts;
    const auto fetch = [&](i64 k) { return Fetched{left.fetch(starts.rows, k, end), right.fetch(starts.columns, k, end)}; };
    Real sums[SUMS] = {};
    read_ahead(first, end, DEPTHS, fetch, [&](const Fetched& fetched, i64 k) {
        left.put(tile.left, fetched.of_left, starts.rows, k, end);
        right.put(tile.right, fetched.of_right, starts.columns, k, end);
        __syncthreads();
        tile.add_panels(sums);
        __syncthreads();
    });
#pragma unroll
    for (int sum = 0; sum < SUMS; sum++) results[sum] = sums[sum];
}

// A thread has four rows by four columns.
template <class Real> struct FloatTile {
    struct alignas(16) Panel {
        Real at[DEPTHS][SIDE + 4];  // padded, so that neighbouring depths are in other banks
        template <class E> INLINE void set(int line, int k, E x) { at[k][line] = load(&x); }
    };
    Starts starts;
    Panel left, right;

    static INLINE int row(int sum) { return threadIdx.x / 16 * 4 + sum / 4; }
    static INLINE int column(int sum) { return threadIdx.x % 16 * 4 + sum % 4; }

    INLINE void add_panels(Real* sums) const {
#pragma unroll 8
        for (int k = 0; k < DEPTHS; k++) {
            const Packet<Real, 4> xs = load_packet<4>(left.at[k] + row(0)), ws = load_packet<4>(right.at[k] + column(0));
#pragma unroll
            for (int sum = 0; sum < SUMS; sum++) sums[sum] = fused(xs.at[sum / 4], ws.at[sum % 4], sums[sum]);
        }
    }
};

// On the tensor cores, a warp has 32 rows by 16 columns.
INLINE int top_of_warp() { return threadIdx.x / 128 * 32; }
INLINE int side_of_warp() { return threadIdx.x / 32 % 4 * 16; }

#ifdef HAS_TENSOR_CORES
// For two operands of one 16-bit type. A warp has two by two of the products in tensor_cores.cuh.
template <class E> struct HalfTile {
    struct alignas(16) Panel {
        E at[SIDE][DEPTHS + 8];
        INLINE void set(int line, int k, E x) { at[line][k] = x; }
        INLINE u32 pair(int line, int k) const { return *(const u32*)&at[line + threadIdx.x % 32 / 4][k + threadIdx.x % 4 * 2]; }
    };
    Starts starts;
    Panel left, right;

    static INLINE int row(int sum) { return top_of_warp() + sum / 8 * 16 + sum / 2 % 2 * 8 + threadIdx.x % 32 / 4; }
    static INLINE int column(int sum) { return side_of_warp() + sum / 4 % 2 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

    INLINE void add_panels(float* sums) const {
#pragma unroll
        for (int k = 0; k < DEPTHS; k += 16) {
#pragma unroll
            for (int part = 0; part < 4; part++) {
                const int top = top_of_warp() + part / 2 * 16, side = side_of_warp() + part % 2 * 8;
                const u32 rows[4] = {left.pair(top, k), left.pair(top + 8, k), left.pair(top, k + 8), left.pair(top + 8, k + 8)};
                Narrow<E>::multiply(*(float(*)[4])(sums + 4 * part), rows, right.pair(side, k), right.pair(side, k + 8));
            }
        }
    }
};
#else
template <class E> using HalfTile = FloatTile<float>;
#endif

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

    static INLINE int row(int sum) { return top_of_warp() + sum / 4 * 8 + threadIdx.x % 32 / 4; }
    static INLINE int column(int sum) { return side_of_warp() + sum / 2 % 2 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

    template <class F> INLINE void multiply(float* results, const i32* left, Blocks<F> right, i64, i64 depth) {
        struct Fetched { RoundedRun x; typename Blocks<F>::Stored weights; };
        const int line = threadIdx.x / RUNS, own = threadIdx.x % RUNS;
        const i64 runs = depth / RUN, first_of_column = (u64)starts.columns[line] / RUN;
        const i32* row = left + starts.rows[line];
        const auto fetch = [&](i64 first) {
            const i64 run = op_minimum(first + own, runs - 1);
            return Fetched{read_rounded(row, run), right.stored(first_of_column + run)};
        };
        float sums[SUMS] = {};
        read_ahead(0, runs, RUNS, fetch, [&](const Fetched& fetched, i64 first) {
            const RunOfWeights weights = right.decoded(fetched.weights, first_of_column + first + own);
            *(Packet<i32, RUN_WORDS>*)&codes[line][own * RUN_WORDS] = fetched.x.codes;
            *(Packet<i32, RUN_WORDS>*)&levels[line][own * RUN_WORDS] = weights.levels;
            of_rows[own][line] = fetched.x.numbers, of_columns[own][line] = weights.numbers;
            __syncthreads();
            for (int run = 0; run < RUNS && first + run < runs; run++) add_run<F>(sums, run);
            __syncthreads();
        });
#pragma unroll
        for (int sum = 0; sum < SUMS; sum++) results[sum] = sums[sum];
    }

    template <class F> INLINE void add_run(float* sums, int run) const {
        constexpr int HALVES = 2 / F::GROUPS;  // of a run, in a group
#pragma unroll
        for (int sum = 0; sum < SUMS; sum += 2) {
            const i32* of_row = codes[row(sum)] + run * RUN_WORDS + threadIdx.x % 4;
            const i32* of_column = levels[side_of_warp() + sum / 2 % 2 * 8 + threadIdx.x % 32 / 4] + run * RUN_WORDS + threadIdx.x % 4;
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
