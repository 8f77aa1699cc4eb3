// One group's part of sorting rows. See row_sorting.py.

// The sum of `count` over the block's earlier threads.
INLINE i64 before_this_thread(i64 count) {
    __shared__ i64 of_warps[32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    i64 before = 0;
    for (int distance = 1; distance < 32; distance *= 2) {
        const i64 of_others = from_lane(count, distance);
        before += lane & distance ? of_others : 0;
        count += of_others;
    }
    __syncthreads();
    if (lane == 0) of_warps[warp] = count;
    __syncthreads();
    for (int earlier = 0; earlier < warp; earlier++) before += of_warps[earlier];
    return before;
}

template <class I>
INLINE void sort_group(i64 group, const I* groups, i64 stride, i64 rows, i64 matrices, i64* numbers, i64* starts, i64* used) {
    const auto group_of = [&](i64 row) {
        const i64 named = groups[row * stride];
        return named < 0 || named >= matrices ? matrices : named;
    };
    const i64 share = (rows + blockDim.x - 1) / blockDim.x;
    const i64 first = threadIdx.x * share, end = op_minimum(first + share, rows);
    i64 earlier = 0, own = 0;
    for (i64 row = first; row < end; row++) earlier += group_of(row) < group, own += group_of(row) == group;
    const i64 start = across_block(earlier, Sum()), members = across_block(own, Sum());

    const bool has_slot_for_each_place = rows <= matrices;
    i64 place = start + before_this_thread(own);
    for (i64 row = first; row < end; row++) {
        if (group_of(row) != group) continue;
        if (has_slot_for_each_place) used[place] = place == start ? group : -1;
        numbers[place++] = row;
    }
    if (threadIdx.x != 0) return;
    starts[group] = start;
    if (!has_slot_for_each_place) used[group] = members ? group : -1;
}
