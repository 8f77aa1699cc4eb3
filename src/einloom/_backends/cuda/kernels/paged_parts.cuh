// Attention of single tokens, as in decoding. A block takes MEMBERS heads of one group, which share each load.
//
// The keys are cut into parts at fixed positions, and the parts are folded in order. So the bits are the same whether
// one block folds them as it goes, or many blocks store one each for a second kernel.

const int PART = 128, QUAD = 4;

// One feature of a row's weighted sum.
template <class T> struct Weighted { Softmax<T> softmax; T sum; };

template <class T> INLINE Weighted<T> folded(Weighted<T> a, Weighted<T> b) {
    const T peak = op_maximum(a.softmax.peak, b.softmax.peak), shift = shift_for(peak);
    const T of_a = op_exp(a.softmax.peak - shift), of_b = op_exp(b.softmax.peak - shift);
    return {{peak, fused(a.softmax.mass, of_a, b.softmax.mass * of_b)}, fused(a.sum, of_a, b.sum * of_b)};
}

template <class T> INLINE T finished(Weighted<T> x) { return x.softmax.mass == 0 ? x.sum : x.sum / x.softmax.mass; }

INLINE Range parts_of(Range keys) { return {keys.first / PART, (keys.stop + PART - 1) / PART}; }

template <int N, bool ALIGNED, class E, class T> INLINE void load_neighbours(const E* place, T (&values)[N]) {
    if constexpr (ALIGNED) {
        const Packet<E, N> packet = load_packet<N>(place);
        for (int i = 0; i < N; i++) values[i] = load(&packet.at[i]);
    } else {
        for (int i = 0; i < N; i++) values[i] = load(place + i);
    }
}

template <class P> struct PartBlock {
    typedef typename P::Real T;
    static constexpr int MEMBERS = P::MEMBERS, DIM = P::DIM, ELEMENTS = MEMBERS * DIM;
    static constexpr int OWNED = (ELEMENTS + PAGED_THREADS - 1) / PAGED_THREADS;
    // Of the values, a thread takes FEATURES features of every SLICES-th key, with BATCH loads on the way.
    static constexpr int FEATURES = DIM % QUAD ? 1 : QUAD, BATCH = 8;
    static constexpr int LANES = DIM / FEATURES < PAGED_THREADS ? DIM / FEATURES : PAGED_THREADS;
    static constexpr int SLICES = PAGED_THREADS / LANES;

    alignas(16) T q[DIM][MEMBERS];
    alignas(16) T weights[PART][MEMBERS];
    alignas(16) T sums[SLICES][MEMBERS][DIM];
    Softmax<T> softmaxes[MEMBERS];
    i64 pages[PART / PAGE];

    INLINE void fetch_queries(const P& p, i64 token, i64 head, int first_member) {
        for (int i = threadIdx.x; i < ELEMENTS; i += PAGED_THREADS) {
            const auto line = p.q(token, head, first_member + i / DIM);
            q[i % DIM][i / DIM] = load(line.start + i % DIM * line.stride);
        }
        __syncthreads();
    }

    // Half a warp for a page. A thread multiplies every fourth feature of four keys, and ends up with one key's scores.
    INLINE void score(const P& p, i64 owner, i64 head, i64 base, Range seen) {
        const int first_key = threadIdx.x / PAGE * PAGE, quad = threadIdx.x % QUAD, phase = threadIdx.x % PAGE / QUAD;
        T products[MEMBERS][QUAD] = {};
        if (base + first_key < seen.stop && base + first_key + PAGE > seen.first) {
            const i64 page = p.page(owner, (base + first_key) / PAGE);
            if (threadIdx.x == first_key) pages[first_key / PAGE] = page;
            const auto* keys = p.keys(page, head) + quad * QUAD;
#pragma unroll 16
            for (int step = 0; step < DIM; step += QUAD) {
                const int feature = step + phase;
                if (DIM % QUAD && feature >= DIM) break;
                T k[QUAD];
                load_neighbours<QUAD, P::ALIGNED>(keys + feature * PAGE, k);
                for (int m = 0; m < MEMBERS; m++) {
                    for (int i = 0; i < QUAD; i++) products[m][i] = fused(q[feature][m], k[i], products[m][i]);
                }
            }
        }
        const int key = first_key + quad * QUAD + phase;
        const bool is_seen = seen.first <= base + key && base + key < seen.stop;
#pragma unroll
        for (int m = 0; m < MEMBERS; m++) {
            T own = 0;
#pragma unroll
            for (int i = 0; i < QUAD; i++) {
                const T pair = products[m][i] + from_lane(products[m][i], QUAD), whole = pair + from_lane(pair, 2 * QUAD);
                own = i == phase ? whole : own;
            }
            weights[key][m] = is_seen ? p.shaped(own * p.scale()) : (T)-INFINITE;
        }
        __syncthreads();
    }

    // A warp for a head.
    INLINE void weigh() {
        const int lane = threadIdx.x % 32;
        for (int m = threadIdx.x / 32; m < MEMBERS; m += PAGED_THREADS / 32) {
            T peak = -INFINITE, mass = 0;
            for (int key = lane; key < PART; key += 32) peak = op_maximum(peak, weights[key][m]);
            peak = across_warp(peak, Max());
            for (int key = lane; key < PART; key += 32) mass += weights[key][m] = op_exp(weights[key][m] - shift_for(peak));
            mass = across_warp(mass, Sum());
            if (lane == 0) softmaxes[m] = {peak, mass};
        }
        __syncthreads();
    }

    // Slots that the token does not see are never read, since they may hold NaN.
    INLINE void add_values(const P& p, i64 head, i64 base, Range seen) {
        const int first = op_maximum(seen.first - base, 0ll), stop = op_minimum(seen.stop - base, (i64)PART);
        const int slice = threadIdx.x / LANES;
        for (int feature = threadIdx.x % LANES * FEATURES; feature < DIM && slice < SLICES; feature += LANES * FEATURES) {
            T own[MEMBERS][FEATURES] = {};
#pragma unroll 1
            for (int start = first + slice; start < stop; start += BATCH * SLICES) {
                T v[BATCH][FEATURES];
#pragma unroll
                for (int b = 0; b < BATCH; b++) {
                    const int key = op_minimum(start + b * SLICES, stop - 1);
                    load_neighbours<FEATURES, P::ALIGNED>(p.values(pages[key / PAGE], head) + key % PAGE * DIM + feature, v[b]);
                }
#pragma unroll
                for (int b = 0; b < BATCH; b++) {
                    const int key = op_minimum(start + b * SLICES, stop - 1);
                    const bool exists = start + b * SLICES < stop;
                    for (int m = 0; m < MEMBERS; m++) {
                        for (int i = 0; i < FEATURES; i++) own[m][i] = exists ? fused(weights[key][m], v[b][i], own[m][i]) : own[m][i];
                    }
                }
            }
            for (int m = 0; m < MEMBERS; m++) {
                for (int i = 0; i < FEATURES; i++) sums[slice][m][feature + i] = own[m][i];
            }
        }
        __syncthreads();
    }

    INLINE void take_part(const P& p, i64 token, i64 head, i64 part) {
        const Range seen = visible_keys(p, token);
        score(p, p.owner(token), head, part * PART, seen);
        weigh();
        add_values(p, head, part * PART, seen);
    }

    INLINE Weighted<T> result(int member, int feature) const {
        T sum = sums[0][member][feature];
        for (int slice = 1; slice < SLICES; slice++) sum += sums[slice][member][feature];
        return {softmaxes[member], sum};
    }
};

// Calls `work(block, token, head, first member, copy)` for each of `copies` copies of every block's task.
template <class P, class Work> INLINE void for_lone_tokens(const P& p, i64 copies, Work work) {
    __shared__ PartBlock<P> block;
    const int teams = P::GROUP / P::MEMBERS;
    for (i64 unit = opaque(blockIdx.x); unit < p.tokens() * p.heads() * teams * copies; unit += gridDim.x) {
        const i64 task = unit / teams / copies, token = task / p.heads();
        if (goes_alone(p, token)) work(block, token, task % p.heads(), unit % teams * P::MEMBERS, unit / teams % copies);
    }
}

template <class P> INLINE void attend_alone(const P& p) {
    typedef PartBlock<P> Block;
    for_lone_tokens(p, 1, [&](Block& block, i64 token, i64 head, int first_member, i64) {
        Weighted<typename P::Real> totals[Block::OWNED];
        const auto for_owned = [&](auto work) {
#pragma unroll
            for (int i = 0; i < Block::OWNED; i++) {
                const int element = i * PAGED_THREADS + threadIdx.x;
                if (element < Block::ELEMENTS) work(totals[i], element / P::DIM, element % P::DIM);
            }
        };
        for_owned([&](auto& total, int m, int) { total = {from_sink(p.sink(head, first_member + m)), 0}; });
        const Range parts = parts_of(visible_keys(p, token));
        if (parts.first < parts.stop) block.fetch_queries(p, token, head, first_member);
        for (i64 part = parts.first; part < parts.stop; part++) {
            block.take_part(p, token, head, part);
            for_owned([&](auto& total, int m, int feature) { total = folded(total, block.result(m, feature)); });
        }
        for_owned([&](auto& total, int m, int feature) { p.output(token, head, first_member + m)[feature] = finished(total); });
    });
}

// A stored part is its DIM sums, its peak and its mass. A token's parts are numbered from the first that it sees.
template <class P> INLINE void store_parts(const P& p) {
    typedef PartBlock<P> Block;
    for_lone_tokens(p, p.most_parts(), [&](Block& block, i64 token, i64 head, int first_member, i64 number) {
        const Range parts = parts_of(visible_keys(p, token));
        if (parts.first + number >= parts.stop) return;
        block.fetch_queries(p, token, head, first_member);
        block.take_part(p, token, head, parts.first + number);
        for (int element = threadIdx.x; element < Block::ELEMENTS; element += PAGED_THREADS) {
            const int m = element / P::DIM, feature = element % P::DIM;
            const auto result = block.result(m, feature);
            auto* stored = p.stored_part(token, head, first_member + m, number);
            stored[feature] = result.sum;
            if (feature == 0) stored[P::DIM] = result.softmax.peak, stored[P::DIM + 1] = result.softmax.mass;
        }
    });
}

// A block for each head of each token.
template <class P> INLINE void fold_parts(const P& p) {
    for (i64 row = opaque(blockIdx.x); row < p.tokens() * p.heads() * P::GROUP; row += gridDim.x) {
        const i64 token = row / P::GROUP / p.heads(), head = row / P::GROUP % p.heads(), member = row % P::GROUP;
        if (!goes_alone(p, token)) continue;
        const Range parts = parts_of(visible_keys(p, token));
        for (int feature = threadIdx.x; feature < P::DIM; feature += PAGED_THREADS) {
            Weighted<typename P::Real> total = {from_sink(p.sink(head, member)), 0};
#pragma unroll 4
            for (i64 number = 0; number < parts.stop - parts.first; number++) {
                const auto* stored = p.stored_part(token, head, member, number);
                total = folded(total, {{stored[P::DIM], stored[P::DIM + 1]}, stored[feature]});
            }
            p.output(token, head, member)[feature] = finished(total);
        }
    }
}
