// Finding the largest elements of a row. NaN is the largest, and ties go to the lower index.

template <class T> INLINE bool ranks_above(T a, i64 i, T b, i64 j) {
    const bool a_is_nan = a != a, b_is_nan = b != b;
    return a_is_nan != b_is_nan ? a_is_nan : a_is_nan || a == b ? i < j : a > b;
}

// Picks between two positions in a row, of which -1 stands for none.
template <class E> struct Higher {
    const E* row;
    i64 stride;
    INLINE i64 operator()(i64 i, i64 j) const {
        return i < 0 || (j >= 0 && ranks_above(load(row + j * stride), j, load(row + i * stride), i)) ? j : i;
    }
};

// One block for a row, and one pass for each result.
template <class E> INLINE void select_few(const E* row, i64 stride, i64 length, i64* results, i64 count) {
    const Higher<E> higher = {row, stride};
    for (i64 place = 0, previous = -1; place < count; place++) {
        i64 best = -1;
        for (i64 i = threadIdx.x; i < length; i += blockDim.x) {
            if (i != previous && (previous < 0 || higher(previous, i) == previous)) best = higher(best, i);
        }
        previous = across_block(best, higher);
        if (threadIdx.x == 0) results[place] = previous;
    }
}

// One thread for an element, which counts those above it.
template <class E> INLINE void place_by_rank(const E* row, i64 stride, i64 length, i64* results, i64 count, i64 i) {
    const auto own = load(row + i * stride);
    i64 above = 0;
    for (i64 j = 0; j < length && above < count; j++) above += ranks_above(load(row + j * stride), j, own, i);
    if (above < count) results[above] = i;
}
