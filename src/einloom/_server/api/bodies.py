"""What the bodies of all routes have in common: their types are checked, and no field changes a result in silence."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from einloom._server.refusals import RefusedError, unimplemented
from einloom._server.wire import JsonObject

# By field, the values that ask for nothing. Null always does.
Unimplemented = Mapping[str, tuple[object, ...]]

_MOST_FIELDS = 256
_OUR_NAMES = {"n_predict": "max_tokens", "num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_LIKENESS_OF_A_SLIP = 0.9
_UNION_MEMBERS = ("str", "int", "float", "bool")


class BodyPart(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True)


class RequestBody(BodyPart):
    """A field that it does not know is taken for harmless, unless it looks like a slip of the pen."""

    UNIMPLEMENTED: ClassVar[Unimplemented] = {}

    model: str | None = None

    @classmethod
    def read(cls, body: JsonObject) -> Self:
        if len(body) > _MOST_FIELDS:
            raise RefusedError(f"the body has over {_MOST_FIELDS} fields")
        given = {name: value for name, value in body.items() if value is not None}
        for name, value in given.items():
            if name not in cls.model_fields:
                cls._check_unknown(name, value)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal_of(error) from None

    @classmethod
    def _check_unknown(cls, name: str, value: object) -> None:
        if name in cls.UNIMPLEMENTED:
            if value not in cls.UNIMPLEMENTED[name]:
                ours = _OUR_NAMES.get(name)
                raise unimplemented(name, way_out=f"use {ours}") if ours in cls.model_fields else unimplemented(name)
            return
        by_letters = {_letters(field): field for field in cls.model_fields}
        if meant := get_close_matches(_letters(name[:100]), by_letters, 1, _LIKENESS_OF_A_SLIP):
            raise RefusedError(f"there is no field {name!r:.100}; did you mean {by_letters[meant[0]]}?", name[:100])


def missing(param: str) -> RefusedError:
    return RefusedError(f"{param} is required", param, code="missing_required_parameter")


def malformed(param: str, expected: str, value: Any) -> RefusedError:
    return RefusedError(f"{param} must be {expected}, not {value!r:.80}", param)


def one_or_many(given: str | list[Any], param: str, most: int) -> dict[str, str | list[int]]:
    """A text, or its token ids, or a list of either. Each comes under the name by which an error calls it."""
    if isinstance(given, str) or _is_ids(given):
        return {param: given}
    if not given or not all(isinstance(text, str) or _is_ids(text) for text in given):
        raise malformed(param, "a string, a list of token ids, or a list of either, and no list may be empty", given)
    require_at_most(most, given, param)
    return {f"{param}[{number}]": text for number, text in enumerate(given)}


def require_at_most(most: int, given: list[Any], param: str) -> None:
    if len(given) > most:
        raise RefusedError(f"{param} has {len(given):,} items, over the limit of {most:,}; send fewer at a time", param)


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _refusal_of(error: ValidationError) -> RefusedError:
    """A field with several forms has a complaint for each."""
    complaints = error.errors(include_url=False, include_input=False)
    param = _param(complaints[0]["loc"])
    if complaints[0]["type"] == "missing":
        return missing(param)
    causes = dict.fromkeys(each["msg"] for each in complaints if _param(each["loc"]) == param)
    return RefusedError(f"{param}: {', or '.join(cause[:1].lower() + cause[1:] for cause in causes)}", param)


def _param(location: tuple[int | str, ...]) -> str:
    """Without the names of types, which pydantic puts among those of fields."""
    steps = [step for step in location if isinstance(step, int) or (step.isidentifier() and step not in _UNION_MEMBERS)]
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
