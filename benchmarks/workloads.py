"""How much arithmetic and memory each workload needs at the least, from a model's config."""

from __future__ import annotations

from benchmarks import limits
from einloom._ops.paged import PAGE

_ARITHMETIC = {"BF16": "bfloat16", "Q8_0": "int8", "Q4_0": "int8", "Q4_K_M": "int8"}


def _in_blocks(model) -> int:
    return sum(weight.size for name, weight in model.params.items() if "layer" in name and weight.ndim == 2)


def _head(model) -> int:
    return model.config.vocab_size * model.config.hidden_size


def _bytes_held(weight) -> float:
    encoding = weight._value.type._encoding
    return weight.size * (encoding.format.bits_per_weight / 8 if encoding else weight.dtype.itemsize)


def _attention(model, tokens: int, keys: float) -> float:
    return 4 * model.config.num_hidden_layers * model.config.hidden_size * tokens * keys


def bytes_of_a_step(model, steps: int, context: int, rows: int) -> float:
    """On average. Each step of decoding reads the weights and the cache."""
    cached = model._stepper.page_bytes * (context + steps / 2) / PAGE
    return sum(map(_bytes_held, model.params.values())) + rows * cached


def decoding(model, kind: str, steps: int, context: int, rows: int = 1) -> float:
    """Seconds at the machine's limit."""
    arithmetic = limits.computing(2 * rows * (_in_blocks(model) + _head(model)), _ARITHMETIC.get(kind, "float32"))
    return steps * max(limits.reading(bytes_of_a_step(model, steps, context, rows)), arithmetic)


def forward(model, kind: str, rows: int, length: int, causal: bool = True) -> float:
    tokens = rows * length
    products = limits.computing(2 * tokens * _in_blocks(model), _ARITHMETIC.get(kind, "float32"))
    attention = _attention(model, tokens, length / 2 if causal else length)
    return products + limits.computing(attention, "bfloat16" if kind == "BF16" else "float32")


def training(model, precision: str, rows: int, length: int, full: bool) -> float:
    """Frozen weights need no gradient, which leaves two products of the three."""
    tokens = rows * length
    products = 2 * (3 if full else 2) * tokens * (_in_blocks(model) + _head(model))
    return limits.computing(products + 3 * _attention(model, tokens, length / 2), precision)
