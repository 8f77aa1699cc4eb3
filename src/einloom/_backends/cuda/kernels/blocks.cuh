// Rounding rows, as _ops/block_rounding.py defines it, and moving the bits of blocks.

// Eight neighbouring lanes share a run, and each brings four of its values. All lanes take part, though only those
// with a `record` write.
INLINE void round_run(Packet<float, 4> values, RoundedRun* record) {
    // Compared as integers, NaN is the largest, and so reaches the result through the step.
    int peak_bits = 0;
    for (int i = 0; i < 4; i++) peak_bits = op_maximum(peak_bits, __float_as_int(values.at[i]) & 0x7fffffff);
    for (int distance = 1; distance < 8; distance *= 2) peak_bits = op_maximum(peak_bits, from_lane(peak_bits, distance));
    const float peak = __int_as_float(peak_bits);
    const float step = peak * (float)(1.0 / 127) + (peak - peak);  // NaN also for an infinite peak
    const float inverse = peak > 0x1p-120f ? 127 / peak : 0;

    u32 codes = 0;
    for (int i = 0; i < 4; i++) codes |= (__float_as_int(values.at[i] * inverse + ROUNDER) & 0xffu) << 8 * i;
    int own_half = __dp4a((int)codes, 0x01010101, 0);
    for (int distance = 1; distance < 4; distance *= 2) own_half += from_lane(own_half, distance);
    const int other_half = from_lane(own_half, 4), word = threadIdx.x % RUN_WORDS;
    if (!record) return;
    record->codes.at[word] = codes;
    if (word == 0) record->numbers = {step, {own_half * step, other_half * step}, (own_half + other_half) * step};
}

// The rounded values of a row, from a multiple of four on.
INLINE Packet<float, 4> four_rounded(const i32* row, i64 first) {
    const RoundedRun* record = (const RoundedRun*)row + (u64)first / RUN;
    const i32 codes = read(record->codes.at + (u64)first % RUN / 4);
    const float step = read(&record->numbers.step);
    Packet<float, 4> values;
    for (int i = 0; i < 4; i++) values.at[i] = over_rounder(ROUNDER_BITS + (i8)(codes >> 8 * i)) * step;
    return values;
}

// A file's rows count as one array, whose items are whole blocks.
struct alignas(8) BitPlace { u16 bytes_before, item_bytes, byte, bit; };

// Memory with room for `count` blocks, of which those from `first` on are being moved.
struct BlockRange {
    u8* start;
    i64 count, first;
    INLINE u8& at(BitPlace place, i64 block) const {
        return start[count * place.bytes_before + (first + block) * place.item_bytes + place.byte];
    }
};

INLINE void move_byte(BlockRange source, BlockRange target, const BitPlace* moves, i64 block_bytes, i64 number) {
    const i64 block = number / block_bytes;
    const BitPlace* own = moves + number % block_bytes;
    int byte = 0;
    for (int bit = 0; bit < 8; bit++) {
        const BitPlace place = own[(1 + bit) * block_bytes];
        byte |= (source.at(place, block) >> place.bit & 1) << bit;
    }
    target.at(*own, block) = byte;
}
