"""Elementwise layers."""

from __future__ import annotations

import math

from einloom import random
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._tensor.arithmetic import where
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor, apply, as_tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import float_value, value_of


def relu(x: Operand) -> Tensor:
    value = value_of(x)
    return Tensor(ew.select(ew.less_equal(value, 0), 0, value))


def sigmoid(x: Operand) -> Tensor:
    return apply(ew.sigmoid, x)


def silu(x: Operand) -> Tensor:
    return apply(ew.silu, x)


@explains_keywords
def softplus(x: Operand) -> Tensor:
    """log(1 + exp(x))."""
    value = float_value(x)
    wide = ew.widen(value)
    negative = ew.less(wide, 0)
    return Tensor(ew.cast(ew.add(ew.select(negative, 0, wide), _rounded_corner(wide, negative)), value.dtype))


def log_sigmoid(x: Operand) -> Tensor:
    value = float_value(x)
    wide = ew.widen(value)
    negative = ew.less(wide, 0)
    return Tensor(ew.cast(ew.subtract(ew.select(negative, wide, 0), _rounded_corner(wide, negative)), value.dtype))


def _rounded_corner(x: Value, negative: Value) -> Value:
    """log(1 + exp(-|x|)), which softplus adds to relu.

    Both have a kink at 0. The kinks cancel in every derivative because the same condition picks the side for both.
    """
    return ew.log1p(ew.exp(ew.select(negative, x, ew.negative(x))))


def gelu(x: Operand, approximate: bool = False) -> Tensor:
    """With `approximate`, the tanh form."""
    if approximate not in (True, False):
        raise argument_error(f"gelu: approximate must be True, for the tanh form, or False, not {approximate!r}")
    value = float_value(x)
    wide = ew.widen(value)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision in the negative tail.
        cubic = ew.multiply(wide, ew.add(ew.multiply(ew.multiply(wide, wide), 0.044715), 1))
        gate = ew.sigmoid(ew.multiply(cubic, 2 * math.sqrt(2 / math.pi)))
    else:
        gate = ew.multiply(ew.add(ew.erf(ew.multiply(wide, math.sqrt(0.5))), 1), 0.5)
    gated = ew.scale(wide, gate)  # a closed gate gives zero even for -inf
    return Tensor(ew.cast(gated, value.dtype))


@explains_keywords
def dropout(x: Operand, rate: float, key: Tensor) -> Tensor:
    """Zero each element with probability `rate`, and scale the rest so that the expectation stays."""
    tensor = Tensor(float_value(x))
    if isinstance(rate, int | float):
        if not 0 <= rate <= 1:
            raise argument_error(f"dropout: the rate must be between 0 and 1, not {rate}")
        if rate == 0:
            return tensor
    kept = random.uniform(key, tensor.shape, tensor.names) >= rate
    return where(kept, tensor / (1 - as_tensor(rate)), 0).astype(tensor.dtype)
