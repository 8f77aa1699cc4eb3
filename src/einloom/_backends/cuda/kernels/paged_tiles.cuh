// Long runs over 16-bit pages, on tensor cores. A warp has 16 tokens, and the block shares a stretch of keys.

#ifdef HAS_TENSOR_CORES
template <class P> struct KeyStretch {
    typedef typename P::Stored E;
    // A wide head has too many sums for the registers, so two blocks each take half of its values.
    static constexpr int SLABS = P::DIM > 128 ? 2 : 1, WIDTH = P::DIM / SLABS, KEYS = 64 / SLABS;
    // The padding puts the rows of a square in different banks.
    static constexpr int PACKET = 8, KEYS_STRIDE = KEYS + PACKET, VALUES_STRIDE = WIDTH + PACKET;
    static constexpr int TEAM = PAGED_THREADS * PAGE / KEYS;
    typedef Packet<u32, PACKET / 2> Bits;

    alignas(16) E keys[P::DIM][KEYS_STRIDE];
    alignas(16) E values[KEYS][VALUES_STRIDE];

    // A team of threads copies ELEMENTS of one page. All loads come before any store, or each would wait for the last.
    template <int ELEMENTS, class Read, class Place> static INLINE void copy(Read read, Place place) {
        constexpr int COUNT = ELEMENTS / PACKET / TEAM;
        static_assert(COUNT * PACKET * TEAM == ELEMENTS);
        Bits packets[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) packets[i] = read((i * TEAM + threadIdx.x % TEAM) * PACKET);
#pragma unroll
        for (int i = 0; i < COUNT; i++) *(Bits*)place((i * TEAM + threadIdx.x % TEAM) * PACKET) = packets[i];
    }

    // Values that no token sees become zeros, since they may be NaN. Such keys only spoil scores that are masked.
    INLINE void fetch(const P& p, i64 owner, i64 head, int first_feature, i64 base, Range seen) {
        __syncthreads();
        if (const int first = threadIdx.x / TEAM * PAGE; base + first < seen.stop) {
            const i64 page = p.page(owner, (base + first) / PAGE);
            const E *own_keys = p.keys(page, head), *own_values = p.values(page, head) + first_feature;
            const auto read_value = [&](int i) {
                const i64 key = base + first + i / WIDTH;
                const u32 kept = seen.first <= key && key < seen.stop ? ~0u : 0u;  // a branch would hold up the loads
                Bits bits = *(const Bits*)(own_values + i / WIDTH * P::DIM + i % WIDTH);
                for (u32& word : bits.at) word &= kept;
                return bits;
            };
            copy<P::DIM * PAGE>([&](int i) { return *(const Bits*)(own_keys + i); },
                                [&](int i) { return &keys[i / PAGE][first + i % PAGE]; });
            copy<PAGE * WIDTH>(read_value, [&](int i) { return &values[first + i / WIDTH][i % WIDTH]; });
        }
        __syncthreads();
    }
};

// A warp's tokens. Each lane has part of two rows, 8 apart, which are its `side`s.
template <class P> struct TokenTile {
    typedef KeyStretch<P> Stretch;
    typedef typename P::Stored E;
    static constexpr int DEPTHS = P::DIM / 16, PAGES = Stretch::KEYS / PAGE, COLUMNS = Stretch::WIDTH / 16;

    LeftTile<E> queries[DEPTHS];
    Range visible[2];
    float unscale[2];
    Softmax<float> softmax[2];  // the mass is that of the lane's own keys
    float sums[2 * COLUMNS][4];

    static INLINE int row(int side) { return threadIdx.x % 32 / 4 + 8 * side; }
    static INLINE int column() { return threadIdx.x % 4 * 2; }

    // Rows past the last token repeat it.
    INLINE void start(const P& p, Range tokens, i64 head, i64 member) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const i64 token = op_minimum(tokens.first + row(side), tokens.stop - 1);
            const auto line = p.q(token, head, member);
            float own[2 * DEPTHS][2], largest = 0;
#pragma unroll
            for (int i = 0; i < 4 * DEPTHS; i++) {
                own[i / 2][i % 2] = load(line.start + (i / 2 * 8 + column() + i % 2) * line.stride);
                largest = op_maximum(largest, op_abs(own[i / 2][i % 2]));
            }
            const float scale = scale_into_range<E>(across_row(largest, Max()));
#pragma unroll
            for (int i = 0; i < 2 * DEPTHS; i++) queries[i / 2].set_pair(i % 2 * 2 + side, own[i][0] * scale, own[i][1] * scale);
            unscale[side] = 1 / scale, visible[side] = visible_keys(p, token);
            softmax[side] = from_sink(p.sink(head, member));
            if (column()) softmax[side].mass = 0;
        }
#pragma unroll
        for (int i = 0; i < 8 * COLUMNS; i++) sums[i / 4][i % 4] = 0;
    }

    // Turns products into weights, and rescales what has been summed before.
    INLINE void weigh(const P& p, i64 base, float (&scores)[2 * PAGES][4]) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const int first = clamped(visible[side].first - base, Stretch::KEYS + 1);
            const int stop = clamped(visible[side].stop - base, Stretch::KEYS + 1);
            float peak = softmax[side].peak;
#pragma unroll
            for (int i = 0; i < 4 * PAGES; i++) {
                const int key = i / 2 * 8 + column() + i % 2;
                float& score = scores[i / 2][2 * side + i % 2];
                score = first <= key && key < stop ? p.shaped(score * unscale[side] * p.scale()) : -INFINITE;
                peak = op_maximum(peak, score);
            }
            peak = across_row(peak, Max());
            const float shift = shift_for(peak), decay = op_exp(softmax[side].peak - shift);
            softmax[side] = {peak, softmax[side].mass * decay};
#pragma unroll
            for (int i = 0; i < 4 * PAGES; i++) {
                float& score = scores[i / 2][2 * side + i % 2];
                softmax[side].mass += score = op_exp(score - shift);
            }
#pragma unroll
            for (int i = 0; i < 4 * COLUMNS; i++) sums[i / 2][2 * side + i % 2] *= decay;
        }
    }

    // Pages from `stop` on are skipped: none of these tokens sees them, and they may not have been fetched.
    INLINE void take(const P& p, const Stretch& stretch, i64 base, i64 stop) {
        float scores[2 * PAGES][4] = {};
#pragma unroll
        for (int page = 0; page < PAGES; page++) {
            if (base + page * PAGE >= stop) break;
#pragma unroll
            for (int depth = 0; depth < DEPTHS; depth++) {
                const E* corner = &stretch.keys[16 * depth][page * PAGE];
                queries[depth].template multiply<Stretch::KEYS_STRIDE>(corner, scores[2 * page], scores[2 * page + 1]);
            }
        }
        weigh(p, base, scores);
#pragma unroll
        for (int page = 0; page < PAGES; page++) {
            if (base + page * PAGE >= stop) break;
            LeftTile<E> weights;
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                const float* own = &scores[2 * page + pair / 2][pair % 2 * 2];
                weights.set_pair(pair, own[0] * Narrow<E>::HEADROOM, own[1] * Narrow<E>::HEADROOM);
            }
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) {
                weights.template multiply<Stretch::VALUES_STRIDE>(&stretch.values[page * PAGE][16 * i], sums[2 * i], sums[2 * i + 1]);
            }
        }
    }

    INLINE void finish(const P& p, Range tokens, i64 head, i64 member, int first_feature) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float mass = across_row(softmax[side].mass, Sum());
            const float factor = 1 / ((mass == 0 ? 1 : mass) * Narrow<E>::HEADROOM);
            if (tokens.first + row(side) >= tokens.stop) continue;
            float* output = p.output(tokens.first + row(side), head, member) + first_feature + column();
#pragma unroll
            for (int i = 0; i < 4 * COLUMNS; i++) output[i / 2 * 8 + i % 2] = sums[i / 2][2 * side + i % 2] * factor;
        }
    }
};

template <class P> INLINE Range visible_to_any(const P& p, Range tokens) {
    return {visible_keys(p, tokens.first).first, p.limit(tokens.stop - 1)};
}

template <class P> INLINE void attend_in_tiles(const P& p) {
    typedef KeyStretch<P> Stretch;
    __shared__ Stretch stretch;
    for_long_runs(p, Stretch::SLABS, [&](Range run, i64 head, i64 member, int slab) {
        const i64 first = run.first + threadIdx.x / 32 * 16, owner = p.owner(run.first);
        const Range tokens = {first, op_minimum(first + 16, run.stop)}, seen = visible_to_any(p, run);
        const bool has_tokens = first < run.stop;
        const Range own = has_tokens ? visible_to_any(p, tokens) : Range{0, 0};
        TokenTile<P> tile;
        tile.start(p, tokens, head, member);
        for (i64 base = seen.first / PAGE * PAGE; base < seen.stop; base += Stretch::KEYS) {
            stretch.fetch(p, owner, head, slab * Stretch::WIDTH, base, seen);
            if (base < own.stop && base + Stretch::KEYS > own.first) tile.take(p, stretch, base, own.stop);
        }
        tile.finish(p, tokens, head, member, slab * Stretch::WIDTH);
    });
}
#else
template <class P> INLINE void attend_in_tiles(const P& p) { attend_in_runs(p); }
#endif
