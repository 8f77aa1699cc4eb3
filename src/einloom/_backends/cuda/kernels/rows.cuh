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

// One pass of a merge sort, with a thread for each element. `sorted` has positions in the row, in runs of `run`.
// An element goes after those of its own run that are before it, and those of the neighbouring run that rank above it.
template <class E>
INLINE void merge_element(const E* row, i64 stride, i64 length, i64* merged, i64 count, const i64* sorted, i64 run, i64 i) {
    const i64 own = run == 1 ? i : sorted[i], neighbour = (i & -run) ^ run;
    const auto value = load(row + own * stride);
    i64 low = neighbour, high = neighbour + run < length ? neighbour + run : length;
    while (low < high) {
        const i64 middle = (low + high) / 2, other = run == 1 ? middle : sorted[middle];
        if (ranks_above(load(row + other * stride), other, value, own)) low = middle + 1;
        else high = middle;
    }
    const i64 place = (i & ~run) + (low - neighbour);
    if (place < count) merged[place] = own;
}
