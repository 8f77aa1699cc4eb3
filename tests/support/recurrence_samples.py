"""The samples of the recurrences."""

import numpy as np

import einloom as el
from einloom._engine.slots import FRESH, GOES_ON, UNSAVED, LayerSlots
from einloom.nn import gated_delta_rule, short_conv
from tests.support.sample import on, wide

# Three runs: from a slot into another, from zeros with a save in the middle, and in place.
_LOADS = el.tensor(np.array([1, GOES_ON, FRESH, GOES_ON, GOES_ON, 3]), "seq")
_SAVES = el.tensor(np.array([UNSAVED, 0, UNSAVED, 2, UNSAVED, 3]), "seq")


def _delta_operands(q, k, v, log_decay, beta):
    """Keys, decays and rates with which the state stays small."""
    per_token = "seq", "key_heads", "group"
    q, k = (x.named("seq", "key_heads", "dim") for x in (q, k / 4))
    return (
        q,
        k,
        v.named(*per_token, "value_dim"),
        (-log_decay * log_decay / 8).named(*per_token),
        (beta / 2).named(*per_token),
    )


def _delta_shapes(tokens):
    return (tokens, 2, 3), (tokens, 2, 3), (tokens, 2, 2, 2), (tokens, 2, 2), (tokens, 2, 2)


def _joined(outputs, slots):
    return el.concat([wide(outputs).unnamed().reshape(-1), slots.store.unnamed().reshape(-1)]).astype(outputs.dtype)


def _delta_rule_in_slots(store, *operands):
    slots = LayerSlots(wide(store).named("slot", "key_heads", "group", "dim", "value_dim"))
    return _joined(*slots.delta_rule(*_delta_operands(*operands), _LOADS, _SAVES))


def _short_conv_in_slots(store, x, weight):
    slots = LayerSlots(wide(store).named("slot", "past", "heads", "dim"))
    return _joined(
        *slots.convolved(x.named("seq", "heads", "dim"), weight.named("heads", "dim", "tap"), _LOADS, _SAVES)
    )


def _short_conv(x, weight):
    return short_conv(x.named("batch", "seq", "channels"), weight.named("channels", "tap")).unnamed()


RECURRENCE_SAMPLES = {
    "gated delta rule": on(lambda *xs: gated_delta_rule(*_delta_operands(*xs)).unnamed(), *_delta_shapes(35)),
    "gated delta rule in slots": on(_delta_rule_in_slots, (4, 2, 2, 3, 2), *_delta_shapes(6)),
    "short convolution": on(_short_conv, (2, 5, 3), (3, 4)),
    "short convolution in slots": on(_short_conv_in_slots, (4, 2, 2, 3), (6, 2, 3), (2, 3, 3)),
}
