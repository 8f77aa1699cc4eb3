"""The states of recurrent layers, a slot for each, and the operations that take a step's tokens through them."""

from __future__ import annotations

from typing import NamedTuple

from einloom import Tensor
from einloom._control.slot_recurrences import DeltaRuleInSlots, RecurrenceInSlots, ShortConvInSlots
from einloom._ir.builder import emit, emit_one
from einloom._ir.value import Value
from einloom._ops.elementwise import CheckIndex
from einloom._ops.recurrence import GOES_ON, UNSAVED, DeltaOperands
from einloom.nn._recurrences import delta_operands


class LayerSlots(NamedTuple):
    """It is updated in place when it is donated. `_control/slot_recurrences.py` explains `loads` and `saves`."""

    store: Tensor  # [slot, ...]

    def convolved(self, x: Tensor, weight: Tensor, loads: Tensor, saves: Tensor) -> tuple[Tensor, LayerSlots]:
        """`el.nn.short_conv` of `x[seq, *features]`, from a store `[slot, past, *features]`."""
        features = (self.store.names or ())[2:]
        if weight.sizes["tap"] == 1:
            return (x * weight.sum("tap")).astype(x.dtype), self
        operands = weight.transpose("tap", *features), x.transpose("seq", *features)
        return self._through(ShortConvInSlots(), loads, saves, *(self._widened(own) for own in operands), like=x)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, loads: Tensor, saves: Tensor
    ) -> tuple[Tensor, LayerSlots]:
        """`el.nn.gated_delta_rule` of `v[seq, *heads, value_dim]`, from a store `[slot, *heads, dim, value_dim]`."""
        _, *heads, dim, value_dim = self.store.names or ()
        given = DeltaOperands(q._value, k._value, v._value, log_decay._value, beta._value)
        operands = delta_operands(given, self._widened(v.transpose("seq", *heads, value_dim)).type, dim)
        return self._through(DeltaRuleInSlots(), loads, saves, *operands, like=v)

    def _widened(self, x: Tensor) -> Value:
        return x.astype(self.store.dtype)._value

    def _through(
        self, recurrence: RecurrenceInSlots, loads: Tensor, saves: Tensor, *operands: Value, like: Tensor
    ) -> tuple[Tensor, LayerSlots]:
        last = self.store._value.shape[0] - 1
        loaded = emit_one(CheckIndex(GOES_ON, last, 0, "a slot to load"), loads._value)
        saved = emit_one(CheckIndex(UNSAVED, last, 0, "a slot to save"), saves._value)
        outputs, store = map(Tensor, emit(recurrence, self.store._value, loaded, saved, *operands))
        return outputs.transpose(*like.names or ()).astype(like.dtype), LayerSlots(store)
