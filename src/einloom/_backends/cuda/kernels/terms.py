"""A kernel's body at one position, as C: the part that loops and the epilogues of products share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from einloom._backends.cuda.kernels.source import ERROR_RECORD, IN_REGISTER, Source
from einloom._compiler.lowering.kernels import Body, Indexed, Ref, Store, Term
from einloom._storage.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, INTEGERS, DType

_FROM_BITS = {
    FLOAT16: "from_half((unsigned short){})",
    BFLOAT16: "from_bfloat((unsigned short){})",
    FLOAT32: "__int_as_float((int){})",
    FLOAT64: "__longlong_as_double((i64){})",
}


def literal(bits: bytes, dtype: DType) -> str:
    return _FROM_BITS.get(dtype, f"({IN_REGISTER[dtype]}){{}}").format(f"{int.from_bytes(bits, 'little'):#x}ull")


def rounded(value: str, dtype: DType) -> str:
    return f"round_{dtype.name}({value})" if dtype in HALVES else value


def convert(value: str, source: DType, target: DType) -> str:
    """Does what `dtypes.convert` does."""
    if source == target:
        return value
    if target == BOOL:
        return f"({value} != 0)"
    if source in FLOATS and target in INTEGERS:
        return f"saturate<{IN_REGISTER[target]}>({value})"
    return rounded(value if (source, target) == (FLOAT64, FLOAT16) else f"({IN_REGISTER[target]}){value}", target)


class Evaluation:
    """Each term is written when it is first asked for. Those in `known` already have a name."""

    def __init__(self, source: Source, body: Body, position: Sequence[str], known: Mapping[int, str]) -> None:
        self._source, self._body, self._position = source, body, position
        self.names = dict(known)

    def value(self, number: int) -> str:
        if number not in self.names:
            term = self._body.terms[number]
            self.names[number] = self._source.define(IN_REGISTER[term.dtype], self._expression(term))
        return self.names[number]

    def store(self, stores: Iterable[Store]) -> None:
        # All loads come first, since a result may be taking an operand's place in memory.
        for store, value in [(store, self.value(store.term)) for store in stores]:
            exists, place = self._place(store.target, store.indexed)
            place = self._source.define("auto", f"{exists} ? {place} : nullptr")
            total = f"op_add(load({place}), {value})" if store.add else value
            self._source.line(f"if ({exists}) store({place}, {total});")

    def _place(self, ref: Ref, indexed: Indexed | None) -> tuple[str, str]:
        """Whether there is an element, which in an empty table there is not, and its address."""
        source, start = self._source, self._source.pointer(ref, self._position)
        if indexed is None:
            return "true", start
        index, extent = f"load({source.pointer(indexed.indices, self._position)})", source.size(indexed.extent)
        return f"({extent} > 0)", f"({start} + clamped({index}, {extent}) * {source.size(indexed.stride)})"

    def _expression(self, term: Term) -> str:
        source, operands = self._source, [self.value(operand) for operand in term.operands]
        detail: Any = term.detail
        match term.operation:
            case "load":
                return f"load({source.pointer(detail[0], self._position)})"
            case "lookup":
                exists, place = self._place(*detail)
                return f"{exists} ? load({place}) : 0"
            case "literal":
                return literal(detail[0], term.dtype)
            case "position":
                return f"{source.size(detail[0])} + {source.dot(self._position, detail[1])}"
            case "astype":
                return convert(operands[0], self._body.terms[term.operands[0]].dtype, term.dtype)
            case "check_index":
                limits = ", ".join(map(source.size, detail))
                return f"checked({operands[0]}, {limits}, (i64*){source.size(ERROR_RECORD)})"
        return rounded(f"op_{term.operation}({', '.join(operands)})", term.dtype)
