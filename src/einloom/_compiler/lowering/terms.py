"""The body of a loop or of a product's epilogue: terms, each computed from earlier ones, and where some are stored.

A term refers to earlier ones by their number in the body. One that is `per_row` has a single value for all of the
loop's reduced axes. Terms are named tuples because lowering hashes thousands of them; tuples compare equal whatever
their class, so each also holds its `operation`, which no other class uses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from einloom._ops.reducing import Kind, accumulator
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import DType


class Argument(NamedTuple):
    number: int


Size: TypeAlias = int | Argument


class BlockMatrix(NamedTuple):
    """Memory that holds `[outputs, depth]` in panels of blocks. It is addressed as if those were plain floats."""

    format: BlockFormat
    depth: int


class Ref(NamedTuple):
    """Memory, with a stride in elements for each loop axis. See `layouts.Paneled` for a `panel_axis`."""

    base: Argument
    offset: Size
    dtype: DType
    strides: tuple[Size, ...]
    panel_axis: int | None = None
    blocks: BlockMatrix | None = None


class Indexed(NamedTuple):
    """Moves a `Ref` by `stride` for each unit of an index that is itself loaded, and clamped below `extent`."""

    indices: Ref
    extent: Size
    stride: Size
    panel_width: int = 0


class Load(NamedTuple):
    dtype: DType
    source: Ref
    per_row: bool = False
    operation: str = "load"


class Lookup(NamedTuple):
    """An element of a table, at an index that is itself loaded."""

    dtype: DType
    table: Ref
    indexed: Indexed
    per_row: bool = False
    operation: str = "lookup"


class Constant(NamedTuple):
    dtype: DType
    bits: bytes
    per_row: bool = False
    operation: str = "constant"


class Position(NamedTuple):
    """The number `offset + position · strides`, which is how iotas and extents arrive."""

    dtype: DType
    offset: Size
    strides: tuple[Size, ...]
    per_row: bool = False
    operation: str = "position"


class ProductResult(NamedTuple):
    """An element of one of the kernel's products, which the kernel supplies."""

    dtype: DType
    product: int
    per_row: bool = False
    operation: str = "product"


class Converted(NamedTuple):
    dtype: DType
    operand: int
    per_row: bool = False
    operation: str = "astype"


class CheckedIndex(NamedTuple):
    """An index from `low` to `high`, plus `wrap` if it is negative. Any other fails the run with the `check`."""

    dtype: DType
    operand: int
    low: Size
    high: Size
    wrap: Size
    check: Argument
    per_row: bool = False
    operation: str = "check_index"


class Reduction(NamedTuple):
    """Of a term over the loop's reduced axes."""

    dtype: DType
    operand: int
    kind: Kind
    per_row: bool = True
    operation: str = "reduce"

    @property
    def running_dtype(self) -> DType:
        return accumulator(self.dtype) if self.kind == "sum" else self.dtype


class Applied(NamedTuple):
    """The elementwise primitive whose name is `operation`."""

    dtype: DType
    operands: tuple[int, ...]
    per_row: bool
    operation: str


Term: TypeAlias = Load | Lookup | Constant | Position | ProductResult | Converted | CheckedIndex | Reduction | Applied


def operands_of(term: Term) -> tuple[int, ...]:
    if isinstance(term, Applied):
        return term.operands
    return (term.operand,) if isinstance(term, Converted | CheckedIndex | Reduction) else ()


class Store(NamedTuple):
    term: int
    target: Ref
    per_row: bool = False
    indexed: Indexed | None = None
    combine: str | None = None  # the elementwise operation that joins the term to what is there


class _Pass(NamedTuple):
    """One walk over a row for its `reductions`, and the values of the whole row that are known after it."""

    reductions: dict[int, Reduction]
    per_row: list[int]


class Body(NamedTuple):
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]

    def compute_rows(self, reduce: Callable[[dict[int, Reduction]], None], compute: Callable[[int], object]) -> None:
        """Have a back end write the `per_row` terms in order, each after the walks that it needs."""
        for reductions, per_row in self._passes():
            if reductions:
                reduce(reductions)
            for number in per_row:
                compute(number)

    def _passes(self) -> list[_Pass]:
        """In order. The first has no reductions, and so needs no walk."""
        passes = [_Pass({}, [])]
        known_after: list[int] = []  # for each term, the pass that it waits for
        for number, term in enumerate(self.terms):
            wait = max((known_after[operand] for operand in operands_of(term)), default=0)
            if isinstance(term, Reduction):
                wait += 1
                if wait == len(passes):
                    passes.append(_Pass({}, []))
                passes[wait].reductions[number] = term
            if term.per_row:
                passes[wait].per_row.append(number)
            known_after.append(wait)
        return passes

    def products(self) -> dict[int, int]:
        """From the number of each term that is a `ProductResult` to that of its product."""
        return {number: term.product for number, term in enumerate(self.terms) if isinstance(term, ProductResult)}

    def loads(self) -> list[Ref]:
        return [term.source for term in self.terms if isinstance(term, Load)]
