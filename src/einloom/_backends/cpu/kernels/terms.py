"""Evaluate a kernel's body at one position: the part that loops and matmul epilogues share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import BITS, I64, Index, Val, dot, is_static, larger, select
from einloom._backends.cpu.kernels.elements import IN_MEMORY, Pointer, convert, decode, encode_exact, rounded
from einloom._backends.cpu.kernels.functions import FUNCTIONS
from einloom._backends.cpu.kernels.pairs import among_pairs
from einloom._backends.cpu.kernels.powers import power_of_constant
from einloom._compiler.lowering.terms import (
    Applied,
    Body,
    CheckedIndex,
    Constant,
    Converted,
    Indexed,
    Load,
    Lookup,
    Position,
    Ref,
    Store,
    Term,
    operands_of,
)
from einloom._storage.dtypes import BFLOAT16, FLOAT64, FLOATS, INTEGERS

# Rough cycles for an element of float32. One of float64 takes twice as many.
_COSTLY = {"exp": 2, "sigmoid": 3, "silu": 3, "log": 3, "log1p": 4, "tanh": 4, "erf": 4, "random_bits": 8}
_COSTLY |= {"expm1": 2, "log2": 4, "log10": 4, "sin": 3, "cos": 3, "atan2": 4, "power": 7}
_COSTLY |= {"floor_divide": 4, "remainder": 3}
_LANE_BY_LANE = {("erf", FLOAT64): 60}
_LANE_BY_LANE |= {(name, dtype): 20 for name in ("floor_divide", "remainder", "power") for dtype in INTEGERS}


def is_costly(term: Term) -> bool:
    return term.operation in _COSTLY


def _cycles(term: Term) -> float:
    if not is_costly(term):
        return 0.15
    in_vectors = _COSTLY[term.operation] * (2 if term.dtype == FLOAT64 else 1)
    return _LANE_BY_LANE.get((term.operation, term.dtype), in_vectors)


def cycles_per_element(body: Body) -> float:
    return sum(map(_cycles, body.terms)) + 0.3 * len(body.stores)


def _reads_pairs(ref: Ref, indexed: Indexed) -> bool:
    return bool(indexed.panel_width) and ref.dtype == BFLOAT16


class Evaluation:
    """The terms at `position`, for `lanes` elements along `axis`. Each is computed when first asked for."""

    def __init__(
        self,
        code: KernelCode,
        body: Body,
        position: Sequence[Index],
        axis: int,
        lanes: int,
        outside: Callable[[int], Val | None],
    ) -> None:
        self._code, self._body, self._position, self._axis, self._lanes = code, body, position, axis, lanes
        self._outside = outside  # supplies the terms that are not this loop's to compute
        self.values: dict[int, Val] = {}

    def value(self, number: int) -> Val:
        if number not in self.values:
            supplied = self._outside(number)
            computed = self._compute(self._body.terms[number]) if supplied is None else supplied
            self.values[number] = computed.splat(self._lanes)
        return self.values[number]

    def store(self, stores: Iterable[Store]) -> None:
        # All loads come first, since a result may be taking an operand's place in memory.
        for store, value in [(store, self.value(store.term)) for store in stores]:
            if store.indexed is None:
                places = [(*self._place(store.target), value)]
            else:
                found = self._indexed(store.target, store.indexed)
                places = [(*place, value.lane(i) if len(found) > 1 else value) for i, place in enumerate(found)]
            for pointer, stride, part in places:
                if store.combine:
                    pointer.store(FUNCTIONS[store.combine](pointer.load(part.lanes, stride), part), stride)
                else:
                    pointer.store_bits(encode_exact(part, pointer.dtype), stride)

    def _place(self, ref: Ref) -> tuple[Pointer, Index]:
        strides = self._code.sizes(ref.strides)
        return self._code.pointer(ref).at(dot(self._position, strides)), strides[self._axis]

    def _indexed_position(self, ref: Ref, indexed: Indexed, lane: int) -> Index:
        strides, (indices, step) = self._code.sizes(ref.strides), self._place(indexed.indices)
        index = indices.at(step * lane).load().resized(I64)
        # As an unsigned number a negative index is huge, so one comparison keeps any index inside.
        index = index.intrinsic("umin", larger(self._code.size(indexed.extent) - 1, 0))
        jump, width = self._code.size(indexed.stride), indexed.panel_width
        moved: Index = index // width * jump + index % width if width else index * jump
        position = dot(self._position, strides) + strides[self._axis] * lane + moved
        return among_pairs(position, width) if _reads_pairs(ref, indexed) else position

    def _indexed(self, ref: Ref, indexed: Indexed) -> list[tuple[Pointer, Index]]:
        """One place for all lanes if they share their index and lie apart, and else one place for each lane."""
        stride, step = (self._code.size(own.strides[self._axis]) for own in (ref, indexed.indices))
        strided = is_static(step, 0) and not is_static(stride, 0) and not _reads_pairs(ref, indexed)
        lanes = 1 if strided else self._lanes
        return [(self._code.pointer(ref).at(self._indexed_position(ref, indexed, i)), stride) for i in range(lanes)]

    def _compute(self, term: Term) -> Val:
        code, lanes = self._code, self._lanes
        operands = [self.value(operand) for operand in operands_of(term)]
        match term:
            case Load():
                pointer, stride = self._place(term.source)
                return pointer.load(lanes, stride)
            case Lookup():
                return self._look_up(term)
            case Constant():
                kind = IN_MEMORY[term.dtype]
                bits = code.constant(int.from_bytes(term.bits, "little"), f"i{BITS[kind]}", lanes)
                return decode(bits.convert("bitcast", kind), term.dtype)
            case Position():
                strides = code.sizes(term.strides)
                first = code.size(term.offset) + dot(self._position, strides)
                return code.lane_numbers(lanes) * strides[self._axis] + first
            case Converted():
                return convert(operands[0], self._body.terms[term.operand].dtype, term.dtype)
            case CheckedIndex():
                return self._checked(operands[0], *code.sizes([term.low, term.high, term.wrap, term.check]))
        assert isinstance(term, Applied), "reductions and products are supplied from outside"
        last = self._body.terms[term.operands[-1]]
        if term.operation == "power" and term.dtype in FLOATS and isinstance(last, Constant):
            exponent = float(np.frombuffer(last.bits, last.dtype)[0])
            return rounded(power_of_constant(operands[0], exponent), term.dtype)
        return rounded(FUNCTIONS[term.operation](*operands), term.dtype)

    def _look_up(self, term: Lookup) -> Val:
        code, table, indexed = self._code, term.table, term.indexed
        places = self._indexed(table, indexed)
        if len(places) == 1:
            pointer, stride = places[0]
            return pointer.load(self._lanes, stride)
        return decode(code.vector([pointer.load_bits() for pointer, _ in places]), term.dtype)

    def _checked(self, index: Val, low: Index, high: Index, wrap: Index, number: Index) -> Val:
        outside = (index < low) | (index > high)
        for _ in self._code.when(outside.any()):
            culprit = index.lane(0)
            for lane in reversed(range(index.lanes)):
                culprit = select(outside.lane(lane), index.lane(lane), culprit)
            self._code.fail(number, culprit, low, high)
        result: Val = select(index < 0, index + wrap, index)
        return result
