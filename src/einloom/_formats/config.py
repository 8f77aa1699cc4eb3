"""A checkpoint's JSON settings, read with their types checked."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from einloom._errors import CheckpointError

_MAX_INTEGER = 2**31 - 1
_MAX_LAYERS = 1024
_MAX_NUMBER = 3e38  # still finite as a float32


class Settings:
    """Typed access to a JSON object. A null counts as absent, and each error names the file and the key."""

    def __init__(self, values: Mapping[str, Any], origin: object, prefix: str = "") -> None:
        self.values = values
        self._origin = origin
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if type(value) is not int or not 0 < value <= _MAX_INTEGER:
            self.invalid(key, "a positive 32-bit integer")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """A size that may be 0."""
        value = self._get(key, default)
        if type(value) is not int or not 0 <= value <= _MAX_INTEGER:
            self.invalid(key, "a 32-bit integer, 0 or more")
        return value

    def layer_count(self, key: str) -> int:
        """Bounded, since a plan is made from the config alone."""
        if (count := self.size(key)) > _MAX_LAYERS:
            self.invalid(key, f"at most {_MAX_LAYERS:,}")
        return count

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < _MAX_NUMBER:
            self.invalid(key, "a positive number")
        return float(value)

    def real(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not abs(value) < _MAX_NUMBER:
            self.invalid(key, "a number")
        return float(value)

    def reals(self, key: str, default: float | None = None) -> list[float]:
        value = self._get(key, default)
        numbers = value if isinstance(value, list) else [value]
        if not all(type(number) in (int, float) and abs(number) < _MAX_NUMBER for number in numbers):
            self.invalid(key, "a number or a list of them")
        return list(map(float, numbers))

    def height_and_width(self, key: str, default: int | None = None) -> tuple[int, int]:
        value = self._get(key, default)
        sides = [value.get("height"), value.get("width")] if isinstance(value, dict) else value
        sides = sides if isinstance(sides, list) else [sides] * 2
        if len(sides) != 2 or not all(type(side) is int and 0 < side <= _MAX_INTEGER for side in sides):
            self.invalid(key, "a positive integer, or a height and a width")
        return sides[0], sides[1]

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            self.invalid(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            self.invalid(key, "a list of strings")
        return value

    def token_ids(self, key: str) -> list[int]:
        return self.integers(key, "a token id")

    def integers(self, key: str, each: str = "an integer") -> list[int]:
        value = self._get(key, [])
        numbers = value if isinstance(value, list) else [value]
        if not all(type(number) is int for number in numbers):
            self.invalid(key, f"{each} or a list of them")
        return numbers

    def section(self, key: str) -> Settings:
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.invalid(key, "an object")
        return Settings(value, self._origin, f"{self._prefix}{key}.")

    def with_defaults(self, **defaults: object) -> Settings:
        """For keys that are absent. A null stays, since Transformers does not read it as the default either."""
        return Settings({**defaults, **self.values}, self._origin, self._prefix)

    def with_values(self, **values: object) -> Settings:
        """In place of these keys' own. None removes one."""
        return Settings({**self.values, **values}, self._origin, self._prefix)

    def allow_only(self, key: str, *implemented: object) -> None:
        """Refuse an option that changes the mathematics, unless it is absent or has an implemented value."""
        if key in self and self.values[key] not in implemented:
            choices = " or ".join(json.dumps(value) for value in implemented)
            self.unsupported(key, f"einloom implements {choices}" if choices else "use a checkpoint without it")

    def invalid(self, key: str, expected: str) -> NoReturn:
        raise CheckpointError(f"{self._origin}: {self._prefix}{key} must be {expected}, not {self._quote(key)}")

    def unsupported(self, key: str, way_out: str) -> NoReturn:
        raise CheckpointError(f"{self._origin}: {self._prefix}{key} = {self._quote(key)} is not supported; {way_out}")

    def _get(self, key: str, default: object) -> Any:
        if key in self:
            return self.values[key]
        if default is None:
            raise CheckpointError(f"{self._origin} lacks {self._prefix}{key}, which the model needs")
        return default

    def _quote(self, key: str) -> str:
        text = json.dumps(self.values.get(key))
        return text if len(text) <= 80 else text[:77] + "..."


class Config(Mapping[str, Any]):
    """The contents of config.json, read-only: `config["hidden_size"]` or `config.hidden_size`."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return copy.deepcopy(self._values[key])

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._values:
            raise AttributeError(f"config.json has no {key!r}")
        return self[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Config({self._values!r})"
