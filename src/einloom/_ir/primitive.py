"""What every primitive knows about itself. An instance carries its parameters as fields: see `record`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from einloom._errors import DifferentiationError
from einloom._ir.extents import Extent, Shape
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._storage.dtypes import DType
from einloom._storage.encoding import Encoding
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import Storage

# Elements. Beyond this a kernel is quicker than NumPy, and the result would be kept for good. No pass may read a larger
# constant, since a cached program's key leaves out its values.
LARGEST_FOLDED = 4096

Tangents: TypeAlias = Sequence[Value | None]  # None is a symbolic zero


class Linear(NamedTuple):
    """Stands for an operand that depends on the tangents, while its operation is transposed."""

    type: TensorType

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape


Operands: TypeAlias = Sequence[Value | Linear]


class Labels(NamedTuple):
    """A label for each axis of the operands and the results, or None for an axis that must stay whole.

    Axes with one label can be cut at the same places, and each piece computed by itself. A result that lacks the
    label is then the sum, or the `kind`, of what the pieces give.
    """

    operands: Sequence[Sequence[Hashable]]
    results: Sequence[Sequence[Hashable]]
    kind: Literal["sum", "max", "min"] = "sum"


class Piece(NamedTuple):
    """One shard's share of an operation."""

    label: Hashable
    start: int  # along the first axis with that label
    results: Sequence[TensorType]


class NotLinear(DifferentiationError):
    """Raised by a transpose rule; the pass adds the operation's name and source line."""


class Primitive:
    name: str
    foldable: ClassVar[bool] = True  # may run at compile time when its operands are constants
    # Whether `transpose` takes float32 cotangents for 16-bit results. If not, they are rounded for it.
    takes_wide_cotangents: ClassVar[bool] = False
    body_fields: ClassVar[tuple[str, ...]] = ()  # the parameters that are graphs which it runs
    # It is there for what it does, as a print is. No pass may drop, repeat or reorder it.
    is_effect: bool = False

    def infer(self, *operands: Any, **_: Any) -> TensorType | Sequence[TensorType]:
        """The result types, from the operands' types. Raises ShapeError if they do not fit."""
        raise NotImplementedError

    def reference(self, *arrays: Any, **_: Any) -> Any:
        """The result in NumPy (a list, for several). This defines the primitive."""
        raise NotImplementedError

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        """Emit the results and their tangents. At least one of `tangents` is not None."""
        raise DifferentiationError(f"{self.name} has no derivative")

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        """Emit a cotangent for each `Linear` operand. At least one of `cotangents` is not None.

        That of a 16-bit operand may be left in float32, so that it is rounded only after it is added to the others.
        """
        raise NotLinear

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        """Emit the results with a new first axis of `size`, which the `mapped` operands already have."""
        raise NotImplementedError

    def without_effect(self) -> Primitive | None:
        """What a second copy of the graph has in place of an effect. Nothing will do only if its result is unread."""
        return None

    def labels(self, *operands: Any, **_: Any) -> Labels | None:
        """How it can be split over shards. With None, every shard computes all of it."""
        return None

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value] | None:
        """Emit a piece from its parts of the operands, unless the primitive as it is does that."""
        return None


class KeepsBlocks(Primitive):
    """A view of one operand. If that is quantised, so may its results be. Any other primitive's are plain floats."""

    def encodings(self, shape: Shape, encoding: Encoding) -> Sequence[Encoding | None]:
        """Of the results, from the operand's."""
        raise NotImplementedError

    def view_blocks(self, storage: InBlocks, results: Sequence[Any]) -> Sequence[Storage]:
        """In place of `reference`, if one of the results' types has an encoding."""
        raise NotImplementedError


class Interpreted(Primitive):
    """Outside a trace it runs on values, not on arrays, so that its operands may stay where and as they are."""

    foldable = False

    def interpret(self, *operands: Value) -> Sequence[Value]:
        raise NotImplementedError


class Composite(Primitive):
    """A primitive defined by simpler ones. Any rule that it does not override works on its decomposition."""

    recomputed: ClassVar[bool] = False  # its decomposition must not reuse equal work from elsewhere

    def decompose(self, *operands: Any, **_: Any) -> Sequence[Value]:
        raise NotImplementedError

    def overrides(self, rule: str) -> bool:
        return getattr(type(self), rule) is not getattr(Primitive, rule)
