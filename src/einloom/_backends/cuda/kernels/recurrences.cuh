// The engine's recurrences, token by token; see _control/slot_recurrences.py. A generated `Slots` has the operands.
//
// Threads are launched for every token. Those of a token that starts a run walk the run, and the others leave.

const i64 GOES_ON = -2;  // as in _ops/recurrence.py

template <class P> INLINE bool starts_run(const P& p, i64 token) { return token == 0 || p.load_slot(token) != GOES_ON; }
template <class P> INLINE bool goes_on(const P& p, i64 token) { return token < p.tokens() && !starts_run(p, token); }

// A thread for a channel, with its last inputs in registers.
template <class P> INLINE void convolve_in_slots(const P& p) {
    typedef typename P::Real T;
    const int PAST = P::TAPS - 1;
    for (i64 unit = opaque(thread_number()); unit < p.tokens() * p.channels(); unit += thread_count()) {
        const i64 channel = unit % p.channels();
        i64 token = unit / p.channels();
        if (!starts_run(p, token)) continue;
        const i64 from = p.load_slot(token);
        T window[P::TAPS], weights[P::TAPS];
        for (int tap = 0; tap < P::TAPS; tap++) weights[tap] = p.weight(tap, channel);
        for (int tap = 0; tap < PAST; tap++) window[tap] = from < 0 ? 0 : p.slot(from)[tap * p.channels() + channel];
        do {
            window[PAST] = p.x(token, channel);
            T sum = 0;
            for (int tap = 0; tap < P::TAPS; tap++) sum = fused(window[tap], weights[tap], sum);
            *p.output(token, channel) = sum;
            for (int tap = 0; tap < PAST; tap++) window[tap] = window[tap + 1];
            if (const i64 into = p.save_slot(token); into >= 0) {
                for (int tap = 0; tap < PAST; tap++) p.slot(into)[tap * p.channels() + channel] = window[tap];
            }
        } while (goes_on(p, ++token));
    }
}

// The columns of a head's state do not mix. A warp has a few of them in registers, and SHARERS lanes share each.
template <class P> INLINE void delta_rule_in_slots(const P& p) {
    typedef typename P::Real T;
    const int COLUMNS = 32 / P::SHARERS, ROWS = (P::DIM + P::SHARERS - 1) / P::SHARERS;
    const int first_row = threadIdx.x % 32 / COLUMNS;
    const i64 warps = (p.value_dim() + COLUMNS - 1) / COLUMNS;
    const auto down_column = [&](T x) {
        for (int distance = COLUMNS; distance < 32; distance *= 2) x += from_lane(x, distance);
        return x;
    };
    const auto for_rows = [&](auto work) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            if (const int row = first_row + i * P::SHARERS; row < P::DIM) work(i, row);
        }
    };
    for (i64 unit = opaque(thread_number() / 32); unit < p.tokens() * p.heads() * warps; unit += thread_count() / 32) {
        const i64 head = unit / warps % p.heads(), wanted = unit % warps * COLUMNS + threadIdx.x % COLUMNS;
        i64 token = unit / warps / p.heads();
        if (!starts_run(p, token)) continue;
        // Lanes past the last column repeat it, since they take part in the shuffles.
        const i64 column = op_minimum(wanted, p.value_dim() - 1), width = p.panel_width();
        const i64 start = head * P::DIM * p.value_dim() + column / width * P::DIM * width + column % width;
        const i64 from = p.load_slot(token);
        T state[ROWS], keys[ROWS];
        for_rows([&](int i, int row) { state[i] = from < 0 ? 0 : p.slot(from)[start + row * width]; });
        do {
            const T decay = op_exp(p.log_decay(token, head));
            T recalled = 0, result = 0;
            for_rows([&](int i, int row) {
                keys[i] = p.k(token, head, row), state[i] *= decay;
                recalled = fused(state[i], keys[i], recalled);
            });
            const T correction = (p.v(token, head, column) - down_column(recalled)) * p.beta(token, head);
            for_rows([&](int i, int row) {
                state[i] = fused(keys[i], correction, state[i]);
                result = fused(state[i], p.q(token, head, row), result);
            });
            result = down_column(result);
            if (column != wanted) continue;
            if (first_row == 0) *p.output(token, head, column) = result;
            if (const i64 into = p.save_slot(token); into >= 0) {
                for_rows([&](int i, int row) { p.slot(into)[start + row * width] = state[i]; });
            }
        } while (goes_on(p, ++token));
    }
}
