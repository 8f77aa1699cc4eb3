"""The samples of the recurrences. Tests shard every axis of every operand, so those are few."""

from __future__ import annotations

import numpy as np

import einloom as el
from einloom import Tensor, nn
from einloom._engine.slots import LayerSlots
from einloom._ops.recurrence import FRESH, GOES_ON, UNSAVED
from einloom._selftest.samples.sample import on, wide

# A run from one slot into another, and one from zeros.
_INDICES = el.tensor(np.array([1, GOES_ON, FRESH]), "seq"), el.tensor(np.array([UNSAVED, 0, UNSAVED]), "seq")


def _delta_operands(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """From x[seq, heads, 10], with keys, decays and rates under which the state stays small."""
    q, k, v, root, beta = el.split(x.named("seq", "heads", "dim"), [3, 6, 8, 9], "dim")
    return q, k / 4, v.rename(dim="value_dim"), -(root * root).sum("dim") / 8, beta.sum("dim") / 2


def _joined(outputs: Tensor, slots: LayerSlots) -> Tensor:
    return el.concat([wide(outputs).unnamed().reshape(-1), slots.store.unnamed().reshape(-1)]).astype(outputs.dtype)


def _delta_rule_in_slots(store: Tensor, x: Tensor) -> Tensor:
    slots = LayerSlots(wide(store).named("slot", "heads", "dim", "value_dim"))
    return _joined(*slots.delta_rule(*_delta_operands(x), *_INDICES))


def _short_conv_in_slots(store: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    slots = LayerSlots(wide(store).named("slot", "past", "channels"))
    return _joined(*slots.convolved(x.named("seq", "channels"), weight.named("channels", "tap"), *_INDICES))


def _short_conv(x: Tensor, weight: Tensor) -> Tensor:
    return nn.short_conv(x.named("batch", "seq", "channels"), weight.named("channels", "tap")).unnamed()


RECURRENCE_SAMPLES = {
    "gated delta rule": on(lambda x: nn.gated_delta_rule(*_delta_operands(x)).unnamed(), (35, 2, 10)),
    "gated delta rule in slots": on(_delta_rule_in_slots, (2, 2, 3, 2), (3, 2, 10)),
    "short convolution": on(_short_conv, (2, 5, 3), (3, 4)),
    "short convolution in slots": on(_short_conv_in_slots, (2, 2, 3), (3, 3), (3, 3)),
}
