"""A kernel's body at one position, as C: the part that loops and the epilogues of products share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from einloom._backends.cuda.kernels.source import ERROR_RECORD, IN_REGISTER, CudaSource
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


class CudaEvaluation:
    """Each term is written when it is first asked for. Those in `known` already have a name."""

    def __init__(self, source: CudaSource, body: Body, position: Sequence[str], known: Mapping[int, str]) -> None:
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
            total = f"op_{store.combine}(load({place}), {value})" if store.combine else value
            self._source.line(f"if ({exists}) store({place}, {total});")

    def _place(self, ref: Ref, indexed: Indexed | None) -> tuple[str, str]:
        """Whether there is an element, which in an empty table there is not, and its address."""
        source, start = self._source, self._source.pointer(ref, self._position)
        if indexed is None:
            return "true", start
        index, extent = f"load({source.pointer(indexed.indices, self._position)})", source.size(indexed.extent)
        return f"({extent} > 0)", f"({start} + clamped({index}, {extent}) * {source.size(indexed.stride)})"

    def _expression(self, term: Term) -> str:
        source, operands = self._source, [self.value(operand) for operand in operands_of(term)]
        match term:
            case Load():
                return f"load({source.pointer(term.source, self._position)})"
            case Lookup():
                exists, place = self._place(term.table, term.indexed)
                return f"{exists} ? load({place}) : 0"
            case Constant():
                return literal(term.bits, term.dtype)
            case Position():
                return f"{source.size(term.offset)} + {source.dot(self._position, term.strides)}"
            case Converted():
                return convert(operands[0], self._body.terms[term.operand].dtype, term.dtype)
            case CheckedIndex():
                limits = ", ".join(map(source.size, (term.low, term.high, term.wrap, term.check)))
                return f"checked({operands[0]}, {limits}, (i64*){source.size(ERROR_RECORD)})"
        assert isinstance(term, Applied), "reductions and products are supplied from outside"
        return rounded(f"op_{term.operation}({', '.join(operands)})", term.dtype)
