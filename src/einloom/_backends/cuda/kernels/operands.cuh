// Reading the operands of products: floats in wide loads, rounded rows, and quantised weights.

#ifdef __CUDA_ARCH__
#define ASSUME_GLOBAL(place) __builtin_assume(__isGlobal(place))  // addresses arrive as numbers, which does not say so
#else
#define ASSUME_GLOBAL(place)
#endif

template <int N, class E> INLINE Packet<E, N> read_packet(const E* place) {
    ASSUME_GLOBAL(place);
    return load_packet<N>(place);
}
template <class E> INLINE auto read(const E* place) {
    ASSUME_GLOBAL(place);
    return load(place);
}

INLINE float float_in(const u32* words, int i, const float*) { return __int_as_float(words[i]); }
INLINE float float_in(const u32* words, int i, const Half*) { return from_half(words[i / 2] >> i % 2 * 16); }
INLINE float float_in(const u32* words, int i, const BFloat*) {
    return __int_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
}

// N neighbours as they are stored, which takes half the registers for 16-bit floats.
template <int N, class E> struct Floats {
    static constexpr int WORDS = N * sizeof(E) / 4;
    Packet<u32, WORDS> words;
    INLINE void read_from(const E* place) { words = read_packet<WORDS>((const u32*)place); }
    INLINE float operator[](int i) const { return float_in(words.at, i, (const E*)nullptr); }
};

// N elements from anywhere, likewise not widened until they are used.
template <int N, class E> struct Elements {
    E at[N];
    INLINE void read_from(int i, const E* place) { at[i] = read_packet<1>(place).at[0]; }
    INLINE auto operator[](int i) const { return load(at + i); }
};

// Goes from `first` to `end`, and gives `use` what `fetch` has read for each position. The next BATCH are always under
// way meanwhile. In a plain loop the compiler puts each load beside its use, and few bytes are then ever in flight.
template <int BATCH = 1, class Fetch, class Use> INLINE void read_ahead(i64 first, i64 end, i64 step, Fetch fetch, Use use) {
    if (first >= end) return;
    struct { decltype(fetch(first)) at[BATCH]; } next;
    const auto start_batch = [&](i64 from) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) next.at[i] = fetch(i ? op_minimum(from + i * step, end - 1) : from);
    };
    start_batch(first);
#pragma unroll 1
    for (; first < end; first += BATCH * step) {
        const auto current = next;
        if (first + BATCH * step < end) start_batch(first + BATCH * step);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (i == 0 || first + i * step < end) use(current.at[i], first + i * step);
        }
    }
}

constexpr int RUN = 32, RUN_WORDS = 8;

// An integer below 2^22 that is added to these bits is added to that float, which spares a slow conversion.
constexpr int ROUNDER_BITS = 0x4b400000;
constexpr float ROUNDER = 12582912.f;
INLINE float over_rounder(int bits) { return __int_as_float(bits) - ROUNDER; }

// What goes with the codes of a run of a row: their step, and the sums of the rounded values, by halves and whole.
struct alignas(16) RowNumbers { float step, halves[2], whole; };
struct RoundedRun { Packet<i32, RUN_WORDS> codes; RowNumbers numbers; };

INLINE RoundedRun read_rounded(const i32* row, i64 run) {
    const RoundedRun* place = (const RoundedRun*)row + run;
    ASSUME_GLOBAL(place);
    return *place;
}

// A weight is its group's factor times its level, plus its group's addend. A run has one group or two.
struct alignas(16) GroupNumbers { float factors[2], addends[2]; };
struct RunOfWeights { Packet<i32, RUN_WORDS> levels; GroupNumbers numbers; };

// Adds one group's part of a product to `sum`, from the dot product of its integers, which started at ROUNDER_BITS.
template <class F> INLINE float with_group(float sum, int dot, int group, RowNumbers row, GroupNumbers weights) {
    sum = fused(over_rounder(dot) * weights.factors[group], row.step, sum);
    return F::HAS_MINIMUM ? fused(weights.addends[group], F::GROUPS == 1 ? row.whole : row.halves[group], sum) : sum;
}

// A tensor of `count` blocks of the format F, in the arrays that block_arrays.py describes.
template <class F> struct Blocks {
    const u8* start;
    i64 count;

    // A run as the arrays have it. Nothing that waits for a load is done until it is decoded.
    struct StoredNumbers { u32 scales, low_groups, high_groups; };
    struct Stored {
        Packet<u32, F::LOW_CODE_BITS> low;
        Packet<u32, F::HIGH_CODE_BITS ? F::HIGH_CODE_BITS : 1> high;
        StoredNumbers numbers;
    };

    INLINE Stored stored(i64 number) const {
        constexpr int LOW = F::LOW_CODE_BITS, HIGH = F::HIGH_CODE_BITS;
        Stored run = {};
        run.low = read_packet<LOW>(array<u32>(F::LOW_CODES_AT) + number * LOW);
        if constexpr (HIGH > 0) run.high = read_packet<HIGH>(array<u32>(F::HIGH_CODES_AT) + number * HIGH);
        run.numbers = stored_numbers(number);
        return run;
    }

    static INLINE RunOfWeights decoded(const Stored& stored, i64 number) {
        RunOfWeights run;
        run.numbers = numbers(stored.numbers, number);
#pragma unroll
        for (int word = 0; word < RUN_WORDS; word++) run.levels.at[word] = levels(stored.low.at, stored.high.at, word);
        return run;
    }

    // Four weights, from a multiple of four on, with the bits that the host gives them.
    INLINE Packet<float, 4> four(i64 first) const {
        const i64 number = (u64)first / RUN;
        const int word = (u64)first % RUN / 4;
        const u32 *low = array<u32>(F::LOW_CODES_AT) + number * F::LOW_CODE_BITS, *high = nullptr;
        if constexpr (F::HIGH_CODE_BITS > 0) high = array<u32>(F::HIGH_CODES_AT) + number * F::HIGH_CODE_BITS;
        const GroupNumbers own = numbers(stored_numbers(number), number);
        const bool is_second = F::GROUPS == 2 && word >= RUN_WORDS / 2;
        const float factor = is_second ? own.factors[1] : own.factors[0];
        const float addend = is_second ? own.addends[1] : own.addends[0];
        const i32 bytes = levels(low, high, word);
        Packet<float, 4> weights;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float scaled = factor * over_rounder(ROUNDER_BITS + (i8)(bytes >> 8 * i));
            weights.at[i] = F::HAS_MINIMUM ? scaled + addend : scaled;
        }
        return weights;
    }

  private:
    template <class E> INLINE const E* array(int bytes_before) const { return (const E*)(start + count * bytes_before); }

    // One piece of four neighbouring codes, each in its own byte.
    template <int BITS> static INLINE u32 piece(const u32* words, int word) {
        return words[word % BITS] >> word / BITS * BITS & ((1u << BITS) - 1) * 0x01010101u;
    }

    // Of four neighbours, as signed bytes.
    static INLINE i32 levels(const u32* low, const u32* high, int word) {
        if constexpr (F::HAS_TABLE) {
            const u32 codes = low[word / 2] >> word % 2 * 16, within_half = codes & 0x7777;
            const u32 of_first = __byte_perm((u32)F::TABLE_0, (u32)F::TABLE_1, within_half);
            const u32 of_second = __byte_perm((u32)F::TABLE_2, (u32)F::TABLE_3, within_half);
            return __byte_perm(of_first, of_second, 0x3210 | (codes & 0x8888) >> 1);
        } else {
            u32 codes = piece<F::LOW_CODE_BITS>(low, word);
            if constexpr (F::HIGH_CODE_BITS > 0) codes |= piece<F::HIGH_CODE_BITS>(high, word) << F::LOW_CODE_BITS;
            // With 128 added no byte borrows from the next, and flipping the top bit takes it away again.
            return F::ZERO ? (codes + (128 - F::ZERO) * 0x01010101u) ^ 0x80808080u : codes;
        }
    }

    // The unit of memory that holds an item of an array, and then the item within it.
    template <int BITS> INLINE u32 unit_with(int bytes_before, u64 item) const {
        if constexpr (BITS == 32) return read(array<u32>(bytes_before) + item);
        else if constexpr (BITS == 16) return read(array<u16>(bytes_before) + item);
        else return read(array<u8>(bytes_before) + item / (8 / BITS));
    }
    template <int BITS> static INLINE u32 within(u32 unit, u64 item) {
        if constexpr (BITS == 0 || BITS >= 8) return unit;
        else return unit >> item % (8 / BITS) * BITS & (1u << BITS) - 1;
    }

    INLINE StoredNumbers stored_numbers(u64 number) const {
        constexpr int SCALES_BITS = F::SCALE_IS_EXPONENT ? 8 : F::HAS_MINIMUM ? 32 : 16;
        StoredNumbers stored = {unit_with<SCALES_BITS>(F::SCALES_AT, number / F::RUNS)};
        if constexpr (F::LOW_GROUP_BITS > 0) stored.low_groups = unit_with<F::LOW_GROUP_BITS>(F::LOW_GROUPS_AT, number);
        if constexpr (F::HIGH_GROUP_BITS > 0) stored.high_groups = unit_with<F::HIGH_GROUP_BITS>(F::HIGH_GROUPS_AT, number);
        return stored;
    }

    static INLINE float power_of_two(int stored) {
        return __int_as_float(stored < 2 ? 0x200000 << stored : (stored - 1) << 23);  // the first two are subnormal
    }

    static INLINE GroupNumbers numbers(StoredNumbers stored, u64 number) {
        const float scale = F::SCALE_IS_EXPONENT ? power_of_two(stored.scales) : from_half(stored.scales);
        const float minimum = from_half(stored.scales >> 16);
        const u32 high = within<F::HIGH_GROUP_BITS>(stored.high_groups, number);
        const u32 bits = within<F::LOW_GROUP_BITS>(stored.low_groups, number) | (u64)high << F::LOW_GROUP_BITS;
        GroupNumbers numbers = {};
#pragma unroll
        for (int group = 0; group < F::GROUPS; group++) {
            const int unsigned_scale = bits >> group * F::SCALE_BITS & (1 << F::SCALE_BITS) - 1;
            const int own_scale = F::SCALES_ARE_SIGNED ? (i8)unsigned_scale : unsigned_scale - F::SCALE_ZERO;
            const int above = bits >> F::GROUPS * F::SCALE_BITS >> group * F::MINIMUM_BITS;
            const int own_minimum = (above & (1 << F::MINIMUM_BITS) - 1) - F::MINIMUM_ZERO;
            numbers.factors[group] = F::SCALE_BITS ? scale * (float)own_scale : scale;
            numbers.addends[group] = F::MINIMUM_BITS ? -(minimum * (float)own_minimum) : minimum;
        }
        return numbers;
    }
};
