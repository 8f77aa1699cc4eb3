"""What the operations that carry a state from token to token have in common. Their loops are in `_control`."""

from typing import Generic, NamedTuple, TypeVar

from einloom._ir.extents import Extent
from einloom._ir.primitive import Composite

# Besides a slot, what a token may start from, and where the state after it may go.
FRESH, GOES_ON = -1, -2
UNSAVED = -1

STATE_COLUMNS = 32  # of a delta rule's state, which stay in L1 while the tokens go by

T = TypeVar("T")


class DeltaOperands(NamedTuple, Generic[T]):
    """Those of the gated delta rule: values, or anything else that each operand has one of."""

    q: T
    k: T
    v: T
    log_decay: T
    beta: T


class Recurrence(Composite):
    """One that has a kernel on the CPU, and on CUDA if it works in slots. Elsewhere its decomposition runs."""


def stored_columns(value_dim: Extent) -> Extent:
    """A slot holds a head's `[dim, value_dim]` as `[panel, dim, column]`, with so many columns in each panel."""
    return STATE_COLUMNS if isinstance(value_dim, int) and value_dim % STATE_COLUMNS == 0 else value_dim
