// Attention of long runs of tokens, as in prefill. A block has one head of queries.

// Calls `work(run, head, member, piece)` for each of `pieces` pieces of every long run. Later windows see more keys,
// so they start first.
template <class P, class Work> INLINE void for_long_runs(const P& p, int pieces, Work work) {
    const i64 windows = (p.tokens() + RUN_WINDOW - 1) / RUN_WINDOW, per_window = p.heads() * P::GROUP * pieces;
    for (i64 unit = opaque(blockIdx.x); unit < windows * per_window; unit += gridDim.x) {
        const i64 window_start = (windows - 1 - unit / per_window) * RUN_WINDOW, row = unit % per_window / pieces;
        const u64 starts = run_starts(p, window_start);
        for (i64 token = window_start; token < window_start + RUN_WINDOW;) {
            const Range run = run_around(starts, token);
            if (is_long(run)) work(run, row / P::GROUP, row % P::GROUP, unit % pieces);
            token = run.stop;
        }
    }
}

// One head of one run, as the `Problem` that attention.cuh takes. Its rows are tokens.
template <class P> struct RunProblem {
    typedef typename P::Real T;
    typedef Line<const typename P::Stored> StoredLine;
    const P& p;
    Range run;
    i64 owner, head, member;

    INLINE i64 rows() const { return run.stop; }
    INLINE i64 keys() const { return p.columns() * PAGE; }
    INLINE i64 dim() const { return P::DIM; }
    INLINE i64 value_dim() const { return P::DIM; }
    INLINE i64 start(i64 row) const { return visible_keys(p, row).first; }
    INLINE i64 limit(i64 row) const { return p.limit(row); }
    INLINE T scale() const { return p.scale(); }
    INLINE T shaped(T scaled) const { return p.shaped(scaled); }
    INLINE T rescored(i64, i64, T score) const { return score; }
    INLINE T biased(i64, i64, T score) const { return score; }
    INLINE T sink(i64) const { return p.sink(head, member); }
    INLINE auto q(i64 row) const { return p.q(row, head, member); }
    INLINE StoredLine k(i64 key) const { return {p.keys(p.page(owner, key / PAGE), head) + key % PAGE, PAGE}; }
    INLINE StoredLine v(i64 key) const { return {p.values(p.page(owner, key / PAGE), head) + key % PAGE * P::DIM, 1}; }
    INLINE Line<T> output(i64 row) const { return {p.output(row, head, member), 1}; }
    INLINE void keep_logsumexp(i64, T) const {}
};

template <class P> INLINE void attend_in_runs(const P& p) {
    __shared__ Shared<typename P::Real> shared;
    const int slabs = (P::DIM + SLAB - 1) / SLAB;
    for_long_runs(p, RUN_WINDOW / OWN * slabs, [&](Range run, i64 head, i64 member, int piece) {
        const i64 first = run.first + piece / slabs * OWN;
        const RunProblem<P> problem = {p, run, p.owner(run.first), head, member};
        if (first < run.stop) attend(problem, shared, first, piece % slabs * SLAB);
    });
}
