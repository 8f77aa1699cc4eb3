"""Which keys a block of query rows sees, and hiding the others from its scores."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator

from einloom._backends.cpu.kernels.attention_operands import KEY_BLOCK, Addressing
from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import I32, Index, Val, Variable, dot, larger, select, smaller
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, decode
from einloom._backends.cpu.kernels.packing import pack_lines
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from einloom._compiler.lowering.terms import Ref
from einloom._storage.dtypes import BOOL, INT64

_SEGMENTS_AT_ONCE = 8


class BlockMask(Addressing):
    """The rows are the lanes of `[keys, height]` scores. Spare lanes see no keys."""

    def __init__(self, code: KernelCode, kernel: AttentionKernel, height: int) -> None:
        super().__init__(code, kernel)
        self._height = height
        self._starts, self._limits, self._segments, self._bias_rows = [code.scratch(INT64, height) for _ in range(4)]
        self._biases = code.scratch(self.dtype, KEY_BLOCK * height)

    def begin(self, entry: list[Index], position_of: Callable[[Index], list[Index]], rows: Index) -> None:
        """Note each row's start and limit, its segment, and where its bias lies."""
        code, kernel = self.code, self.kernel
        self._entry = entry
        for lane in code.range(0, self._height):
            position = position_of(lane)
            self._starts.at(lane).store(code.index(self.start(position)))
            self._limits.at(lane).store(code.index(select(lane < rows, self.limit(position), 0)))
            if kernel.segments is not None:
                self._segments.at(lane).store(self.locate(kernel.segments.of_queries, position).load())
            if kernel.bias is not None:
                self._bias_rows.at(lane).store(code.index(dot(position, code.sizes(kernel.bias.strides))))
        self._earliest, self._latest = (0, 0) if kernel.start is None else self._extremes(self._starts)
        self._shortest, self._longest = self._extremes(self._limits)

    def _extremes(self, table: Pointer) -> tuple[Index, Index]:
        values = table.load(self._height)
        return values.fold(smaller), values.fold(larger)

    def keys_in_reach(self) -> tuple[Index, Index]:
        """With segments, only from the first key to the last whose segment lies between those of the rows."""
        if self.kernel.segments is None:
            return self._earliest, self._longest
        code, (lowest, highest) = self.code, self._extremes(self._segments)
        first, stop = Variable(code.index(self._earliest)), Variable(code.index(self._longest))

        def are_outside(key: Index, width: int) -> Val:
            segments = self._key_segments(key, width)
            outside: Val = (segments < lowest) | (segments > highest)
            return outside

        self._narrow(first, stop, are_outside, from_the_end=False)
        self._narrow(first, stop, are_outside, from_the_end=True)
        return first.get(), stop.get()

    def _narrow(self, first: Variable, stop: Variable, skips: Callable[[Index, int], Val], from_the_end: bool) -> None:
        """Move one end of `[first, stop)` inwards, past the keys that `skips` holds for."""
        code = self.code
        for width in (_SEGMENTS_AT_ONCE, 1):

            def can_move(width: int = width) -> Val:
                can = Variable(first.get() + width <= stop.get())
                for _ in code.when(can.get()):
                    can.set(skips(stop.get() - width if from_the_end else first.get(), width).fold(operator.and_))
                return can.get()

            for _ in code.repeat_while(can_move):
                if from_the_end:
                    stop.set(stop.get() - width)
                else:
                    first.set(first.get() + width)

    def _key_segments(self, key: Index, lanes: int = 1) -> Val:
        assert self.kernel.segments is not None
        of_keys = self.kernel.segments.of_keys
        return self.locate(of_keys, [*self._entry, key]).load(lanes, self.last_stride(of_keys))

    def apply(self, scores: Matrix, start: Index, count: Index) -> None:
        """To the scores of `count` keys from `start` on."""
        if self.kernel.bias is not None:
            self._apply_bias(self.kernel.bias, scores, start, count)
        starts, limits = (self._within_block(table, start) for table in (self._starts, self._limits))
        all_see = self._latest - start, self._shortest - start
        if self.kernel.segments is None:
            self._hide(scores, (0, count), all_see, starts, limits)
            return
        for first, stop, segment in self._runs_of_segments(start, start + count):
            is_own = self._segments.load(self._height).equals(segment)
            all_see_in_run = all_see[0], select(is_own.fold(operator.and_), all_see[1], 0)
            # A product, since LLVM would move a selection, and the wide comparison with it, into the loop.
            own_limits = limits * is_own.convert("uitofp", limits.kind)
            self._hide(scores, (first - start, stop - start), all_see_in_run, starts, own_limits)

    def _within_block(self, positions: Pointer, start: Index) -> Val:
        """These are small, so they compare exactly as floats, in vectors like those of the scores."""
        relative: Val = smaller(larger(positions.load(self._height) - start, 0), KEY_BLOCK)
        return relative.convert("trunc", I32).convert("sitofp", IN_REGISTER[self.dtype])

    def _runs_of_segments(self, start: Index, stop: Index) -> Iterator[tuple[Val, Val, Val]]:
        """The first key of each run of one segment, the key after its last, and the segment."""
        key, end = Variable(self.code.index(start)), Variable(self.code.index(stop))
        for _ in self.code.repeat_while(lambda: key.get() < stop):
            first = key.get()
            segment = self._key_segments(first)

            def are_alike(key: Index, width: int, segment: Val = segment) -> Val:
                alike: Val = self._key_segments(key, width).equals(segment)
                return alike

            key.set(first + 1)
            self._narrow(key, end, are_alike, from_the_end=False)
            yield first, key.get(), segment

    def _hide(
        self, scores: Matrix, keys: tuple[Index, Index], all_see: tuple[Index, Index], starts: Val, limits: Val
    ) -> None:
        """Of some of a block's `keys`, visit those that not all rows see."""
        code, (first, stop) = self.code, keys
        stretches = [(first, stop)]
        if self.kernel.start is not None:
            middle = smaller(larger(all_see[0], first), stop)
            stretches = [(first, middle), (middle, stop)]
        stretches[-1] = larger(stretches[-1][0], all_see[1]), stop
        for stretch in stretches:
            for key in code.range(*stretch):
                number, place = code.index(key).convert("sitofp", limits.kind), scores.at(key).start
                seen = number < limits if self.kernel.start is None else (number >= starts) & (number < limits)
                place.store(select(seen, place.load(self._height), -math.inf))

    def _apply_bias(self, bias: Ref, scores: Matrix, start: Index, count: Index) -> None:
        code, stride = self.code, self.last_stride(bias)

        def line(lane: Index) -> Pointer:
            return code.pointer(bias).at(self._bias_rows.at(lane).load() + start * stride)

        def apply(key: Index, lane: Index, of_rows: Val) -> None:
            place = scores.at(key, lane).start
            place.store(self.biased(place.load(self.lanes), of_rows))

        if all(row_stride == 0 for row_stride in bias.strides[len(self._entry) : -1]):
            for key in code.range(0, count):
                of_all = line(0).at(key * stride).load()
                for _ in code.when(~of_all if bias.dtype == BOOL else True):  # padding leaves most keys as they are
                    for lane in code.range(0, self._height, self.lanes):
                        apply(key, lane, of_all)
        elif bias.dtype == BOOL:
            for key, lane in self._vectors(count):
                bits = [line(lane + i).at(key * stride).load_bits() for i in range(self.lanes)]
                apply(key, lane, decode(code.vector(bits), BOOL))
        else:
            pack_lines(code, self._biases, self._height, line, count, stride)
            for key, lane in self._vectors(count):
                apply(key, lane, self._biases.at(key * self._height + lane).load(self.lanes))

    def _vectors(self, count: Index) -> Iterator[tuple[Index, Index]]:
        for key in self.code.range(0, count):
            for lane in self.code.range(0, self._height, self.lanes):
                yield key, lane
