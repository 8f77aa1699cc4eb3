// What the kernels of attention over pages share. The generated `Paged` says where everything lies.
//
// A run is neighbouring tokens of one sequence, at consecutive positions, within one window of RUN_WINDOW tokens.
// A long run shares its loads of keys (paged_runs.cuh). Any other token goes alone (paged_parts.cuh). The tables are
// on the GPU, so both kernels are launched and each finds its own tokens.

const int PAGE = 16, PAGED_THREADS = 128, RUN_WINDOW = 64, LONG_RUN = 16;

template <class P> INLINE Range visible_keys(const P& p, i64 token) {
    const i64 stop = p.limit(token);
    return {op_maximum(stop - p.window(), 0ll), stop};
}

// A bit for each token of the window that starts a run. All lanes of a warp must ask.
template <class P> INLINE u64 run_starts(const P& p, i64 window_start) {
    u64 starts = 1;
    for (int half = 0; half < RUN_WINDOW; half += 32) {
        const i64 token = window_start + half + threadIdx.x % 32;
        const bool goes_on = 0 < token && token < p.tokens() && p.owner(token) == p.owner(token - 1)
                             && p.limit(token) == p.limit(token - 1) + 1;
        starts |= (u64)__ballot_sync(ALL_LANES, !goes_on) << half;
    }
    return starts;
}

INLINE Range run_around(u64 starts, i64 token) {
    const int place = token % RUN_WINDOW;
    const u64 up_to_it = starts << (RUN_WINDOW - 1 - place), after_it = starts >> place >> 1;
    return {token - __clzll(up_to_it), token + (after_it ? __ffsll(after_it) : RUN_WINDOW - place)};
}

INLINE bool is_long(Range run) { return run.stop - run.first >= LONG_RUN; }

template <class P> INLINE bool goes_alone(const P& p, i64 token) {
    return p.tokens() < LONG_RUN || !is_long(run_around(run_starts(p, token / RUN_WINDOW * RUN_WINDOW), token));
}
