"""The arguments of `generate` and `stream`, checked."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from einloom._errors import ArgumentError
from einloom._records import record

_LARGEST = 1e9  # of a penalty or a bias, which keeps the logits within float32
_RULES_OUT = -1e38


@record
class Options:
    """Its fields, in this order, are the public arguments after the prompt. So a new one goes last."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()  # or one string; held as a tuple
    ignore_eos: bool = False
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] | None = None
    template_args: Mapping[str, Any] | None = None
    allow_special: bool = False
    min_p: float | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[Any, float] | None = None  # held with integer keys
    logprobs: int | None = None
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    tool_choice: str | Mapping[str, Any] = "auto"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _as_python(value))
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "logit_bias", _logit_bias(self.logit_bias))
        if not (_is_a(self.max_tokens, Integral) and self.max_tokens >= 0):
            self._refuse("max_tokens", "an integer, 0 or more")
        if not (_is_a(self.temperature, Real) and 0 <= self.temperature < math.inf):
            self._refuse("temperature", "a finite number, 0 or more (0 always takes the likeliest token)")
        if self.top_k is not None and not (_is_a(self.top_k, Integral) and self.top_k >= 1):
            self._refuse("top_k", "an integer, 1 or more (leave it out for no limit)")
        if self.top_p is not None and not (_is_a(self.top_p, Real) and 0 < self.top_p <= 1):
            self._refuse("top_p", "above 0 and at most 1")
        if self.seed is not None and not (_is_a(self.seed, Integral) and 0 <= self.seed < 2**63):
            self._refuse("seed", "an integer from 0 to 2**63 - 1")
        if not isinstance(self.allow_special, bool):
            self._refuse("allow_special", "True or False")
        if self.min_p is not None and not (_is_a(self.min_p, Real) and 0 <= self.min_p <= 1):
            self._refuse("min_p", "from 0 to 1")
        if not (_is_a(self.repetition_penalty, Real) and 1 / _LARGEST <= self.repetition_penalty <= _LARGEST):
            self._refuse("repetition_penalty", "from 1e-9 to 1e9 (1 changes nothing)")
        for name in ("presence_penalty", "frequency_penalty"):
            if not (_is_a(penalty := getattr(self, name), Real) and abs(penalty) <= _LARGEST):
                self._refuse(name, "from -1e9 to 1e9 (0 changes nothing)")
        if self.logprobs is not None and not (_is_a(self.logprobs, Integral) and self.logprobs >= 0):
            self._refuse("logprobs", "the number of alternatives to give for each token, 0 or more")

    def _refuse(self, name: str, expected: str) -> NoReturn:
        raise ArgumentError(f"{name} must be {expected}, not {getattr(self, name)!r}")


def _as_python(value: Any) -> Any:
    """Arithmetic on NumPy's narrow and unsigned numbers would wrap or overflow."""
    return value.item() if isinstance(value, np.number) else value


def _stop_strings(stop: object) -> tuple[str, ...]:
    """One string stands for itself, not for its characters."""
    if stop is None:
        return ()
    strings: tuple[Any, ...] = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ArgumentError(f"stop must be a non-empty string or a list of them, not {stop!r}")
    return strings


def _logit_bias(bias: object) -> dict[int, float] | None:
    """JSON, and so OpenAI's form, has the ids as strings."""
    if bias is None:
        return None
    expected = "logit_bias must be a dict from token ids to numbers up to 1e9, or to -inf"
    if not isinstance(bias, Mapping):
        raise ArgumentError(f"{expected}, not {bias!r:.80}")
    bias = {_as_python(token): _as_python(amount) for token, amount in bias.items()}
    for token, amount in bias.items():
        is_id = _is_a(token, Integral) or (isinstance(token, str) and re.fullmatch("[0-9]{1,18}", token))
        if not (is_id and _is_a(amount, Real) and amount <= _LARGEST):
            raise ArgumentError(f"{expected}, but it has {token!r:.40}: {amount!r:.40}")
    return {int(token): float(amount) if amount > _RULES_OUT else -math.inf for token, amount in bias.items()}


def positive_count(name: str, value: Any) -> int:
    if not (_is_a(value, Integral) and value >= 1):
        raise ArgumentError(f"{name} must be an integer, 1 or more, not {value!r}")
    return int(value)


def _is_a(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
