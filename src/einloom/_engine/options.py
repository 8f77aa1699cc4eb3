"""The arguments of `generate` and `stream`, checked."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

from einloom._errors import ArgumentError


@dataclass(frozen=True)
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", _stop_strings(self.stop))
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

    def _refuse(self, name: str, expected: str) -> NoReturn:
        raise ArgumentError(f"{name} must be {expected}, not {getattr(self, name)!r}")


def _stop_strings(stop: object) -> tuple[str, ...]:
    """One string stands for itself, not for its characters."""
    if stop is None:
        return ()
    strings: tuple[Any, ...] = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ArgumentError(f"stop must be a non-empty string or a list of them, not {stop!r}")
    return strings


def positive_count(name: str, value: Any) -> int:
    if not (_is_a(value, Integral) and value >= 1):
        raise ArgumentError(f"{name} must be an integer, 1 or more, not {value!r}")
    return int(value)


def _is_a(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
