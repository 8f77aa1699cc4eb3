// Attention and its gradient in tiles, without the score matrix. The generated `Problem` says where everything lies.
//
// A block owns OWN lines (query rows, or keys) and a slab of their features, and walks the other side TILE lines at a
// time. In `dots` each lane has one of the other lines; in `accumulate` it has a few of the features.

const int WARPS = 4, PER_WARP = 4, OWN = WARPS * PER_WARP, TILE = 32, CHUNK = 64, SLAB = 128, PER_LANE = SLAB / 32;

template <class E> struct Line { E* start; i64 stride; };

template <class T> struct Shared {
    T own[OWN][CHUNK];
    T other[TILE][CHUNK + 1];  // the odd width spreads a column over all banks
    T weights[OWN][TILE];
};

// Lines and features past the ends read as zeros, since an unfilled cache may hold anything.
template <int LINES, int WIDTH, class T, class Lines>
INLINE void fetch(T (&tile)[LINES][WIDTH], Lines line, i64 first, i64 stop, i64 feature, i64 features) {
    // Neighbouring lanes read neighbours in memory. Where the features are strided, as in a page of keys, those are lines.
    const bool across = LINES == 32 && line(first).stride != 1;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (int i = across ? lane : warp; i < LINES; i += across ? 32 : WARPS) {
        const bool exists = first + i < stop;
        const auto source = line(exists ? first + i : first);
        for (int f = across ? warp : lane; f < CHUNK; f += across ? WARPS : 32) {
            tile[i][f] = exists && feature + f < features ? (T)load(source.start + (feature + f) * source.stride) : (T)0;
        }
    }
}

struct Range { i64 first, stop; };

template <class T, class Own, class Other>
INLINE void dots(Shared<T>& s, Own own, Range mine, Other other, Range theirs, i64 features, T (&sums)[PER_WARP]) {
    const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * PER_WARP;
    for (int r = 0; r < PER_WARP; r++) sums[r] = 0;
    for (i64 feature = 0; feature < features; feature += CHUNK) {
        __syncthreads();
        fetch(s.own, own, mine.first, mine.stop, feature, features);
        fetch(s.other, other, theirs.first, theirs.stop, feature, features);
        __syncthreads();
        for (int f = 0; f < CHUNK; f++) {
            for (int r = 0; r < PER_WARP; r++) sums[r] = fused(s.own[top + r][f], s.other[lane][f], sums[r]);
        }
    }
}

template <class T, class Other>
INLINE void accumulate(Shared<T>& s, const T (&weights)[PER_WARP], Other other, Range theirs, i64 slab, i64 features,
                       T (&sums)[PER_WARP][PER_LANE]) {
    const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * PER_WARP;
#pragma unroll
    for (int chunk = 0; chunk < SLAB; chunk += CHUNK) {
        if (slab + chunk >= features) break;
        __syncthreads();
        for (int r = 0; r < PER_WARP; r++) s.weights[top + r][lane] = weights[r];
        fetch(s.other, other, theirs.first, theirs.stop, slab + chunk, features);
        __syncthreads();
        for (int i = 0; i < TILE; i++) {
            for (int r = 0; r < PER_WARP; r++) {
                for (int f = 0; f < CHUNK; f += 32) {
                    T& sum = sums[r][(chunk + f) / 32];
                    sum = fused(s.weights[top + r][i], s.other[i][f + lane], sum);
                }
            }
        }
    }
}

template <class T> INLINE void put(Line<T> line, const T (&sums)[PER_LANE], T factor, i64 slab, i64 features) {
    for (int c = 0; c < PER_LANE; c++) {
        const i64 feature = slab + c * 32 + threadIdx.x % 32;
        if (feature < features) line.start[feature * line.stride] = sums[c] * factor;
    }
}

// From the first key that one of some rows sees to the last, for every thread.
template <class P> INLINE Range reach(const P& p, Range rows, int count) {
    const i64 row = rows.first + threadIdx.x % 32;
    const bool exists = row < rows.stop && row < rows.first + count;
    return {-across_warp(exists ? -p.start(row) : -p.keys(), Max()), across_warp(exists ? p.limit(row) : 0ll, Max())};
}

template <class P, class T> INLINE T masked(const P& p, i64 row, i64 key, T score) {
    const bool seen = row < p.rows() && p.start(row) <= key && key < p.limit(row);
    return seen ? p.biased(row, key, p.rescored(row, key, score)) : (T)-INFINITE;
}

// What to take from scores before `exp`. A row that has seen nothing yet must not get NaN from infinity less itself.
template <class T> INLINE T shift_for(T peak) { return peak > -INFINITE ? peak : (T)0; }

// Of a row's softmax so far: its largest score, and the sum of its weights relative to that.
template <class T> struct Softmax { T peak, mass; };

// A sink is a key without a value. An infinite one would give NaN.
template <class T> INLINE Softmax<T> from_sink(T sink) {
    return {sink == INFINITE ? (T)3.4e38f : sink, sink == -INFINITE ? (T)0 : (T)1};
}

#define LINES(name) [&](i64 i) { return p.name(i); }

template <class P, class T> INLINE void attend(const P& p, Shared<T>& s, i64 first, i64 slab) {
    const Range rows = {first, p.rows()};
    const i64 top = first + threadIdx.x / 32 * PER_WARP;
    T peaks[PER_WARP], masses[PER_WARP], weights[PER_WARP], sums[PER_WARP][PER_LANE] = {};
    for (int r = 0; r < PER_WARP; r++) {
        const Softmax<T> start = from_sink(top + r < rows.stop ? p.sink(top + r) : (T)-INFINITE);
        peaks[r] = start.peak, masses[r] = start.mass;
    }
    for (Range keys = reach(p, rows, OWN); keys.first < keys.stop; keys.first += TILE) {
        dots(s, LINES(q), rows, LINES(k), keys, p.dim(), weights);
        for (int r = 0; r < PER_WARP; r++) {
            const T score = masked(p, top + r, keys.first + threadIdx.x % 32, p.shaped(weights[r] * p.scale()));
            const T peak = op_maximum(peaks[r], across_warp(score, Max())), shift = shift_for(peak);
            const T decay = op_exp(peaks[r] - shift);
            weights[r] = op_exp(score - shift), peaks[r] = peak;
            masses[r] = masses[r] * decay + across_warp(weights[r], Sum());
            for (int c = 0; c < PER_LANE; c++) sums[r][c] *= decay;
        }
        accumulate(s, weights, LINES(v), keys, slab, p.value_dim(), sums);
    }
    for (int r = 0; r < PER_WARP && top + r < rows.stop; r++) {
        const T mass = masses[r] == 0 ? (T)1 : masses[r], shift = op_abs(peaks[r]) < INFINITE ? peaks[r] : (T)0;
        put(p.output(top + r), sums[r], 1 / mass, slab, p.value_dim());
        if (slab == 0 && threadIdx.x % 32 == 0) p.keep_logsumexp(top + r, shift + op_log(mass));
    }
}

// One thread for a row: the product of its output with that output's cotangent.
template <class P> INLINE void find_drift(const P& p, i64 row) {
    const auto output = p.output(row);
    const auto seed = p.seed(row);
    auto total = 0 * p.scale();
    for (i64 f = 0; f < p.value_dim(); f++) {
        total = fused(load(output.start + f * output.stride), load(seed.start + f * seed.stride), total);
    }
    *p.drift(row) = total;
}

// A product becomes its weight, and the weight's cotangent becomes that of the scaled product.
// Several blocks come by each pair, and the one that `keeps` stores the cotangents of what a score function reads.
template <class P, class T>
INLINE void through_softmax(const P& p, i64 row, i64 key, T& weight, T& cotangent, bool keeps) {
    const T score = p.shaped(weight * p.scale());
    weight = row < p.rows() ? op_exp(masked(p, row, key, score) - p.logsumexp(row)) : (T)0;
    const bool counts = weight != 0 && row < p.rows() && key < p.keys();  // a NaN gets past the first test
    cotangent = counts ? p.pulled(row, key, score, weight * (cotangent - *p.drift(row)), keeps) * p.slope(score) : (T)0;
}

template <class P, class T> INLINE void pull_to_queries(const P& p, Shared<T>& s, i64 first, i64 slab) {
    const Range rows = {first, p.rows()};
    const i64 top = first + threadIdx.x / 32 * PER_WARP;
    T weights[PER_WARP], changes[PER_WARP], sums[PER_WARP][PER_LANE] = {};
    for (Range keys = reach(p, rows, OWN); keys.first < keys.stop; keys.first += TILE) {
        dots(s, LINES(q), rows, LINES(k), keys, p.dim(), weights);
        dots(s, LINES(seed), rows, LINES(v), keys, p.value_dim(), changes);
        for (int r = 0; r < PER_WARP; r++) {
            through_softmax(p, top + r, keys.first + threadIdx.x % 32, weights[r], changes[r], slab == 0);
        }
        accumulate(s, changes, LINES(k), keys, slab, p.dim(), sums);
    }
    for (int r = 0; r < PER_WARP && top + r < rows.stop; r++) put(p.dq(top + r), sums[r], p.scale(), slab, p.dim());
}

template <class P, class T> INLINE void pull_to_keys(const P& p, Shared<T>& s, i64 first, i64 slab) {
    const Range keys = {first, p.keys()};
    const i64 top = first + threadIdx.x / 32 * PER_WARP;
    T weights[PER_WARP], changes[PER_WARP], of_keys[PER_WARP][PER_LANE] = {}, of_values[PER_WARP][PER_LANE] = {};
    for (Range rows = {0, p.rows()}; rows.first < rows.stop; rows.first += TILE) {
        const Range seen = reach(p, rows, TILE);
        if (seen.stop <= first || seen.first >= first + OWN) continue;
        dots(s, LINES(k), keys, LINES(q), rows, p.dim(), weights);
        dots(s, LINES(v), keys, LINES(seed), rows, p.value_dim(), changes);
        for (int r = 0; r < PER_WARP; r++) {
            through_softmax(p, rows.first + threadIdx.x % 32, top + r, weights[r], changes[r], false);
        }
        accumulate(s, changes, LINES(q), rows, slab, p.dim(), of_keys);
        accumulate(s, weights, LINES(seed), rows, slab, p.value_dim(), of_values);
    }
    for (int r = 0; r < PER_WARP && top + r < keys.stop; r++) {
        put(p.dk(top + r), of_keys[r], p.scale(), slab, p.dim());
        put(p.dv(top + r), of_values[r], (T)1, slab, p.value_dim());
    }
}
