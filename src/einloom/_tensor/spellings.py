"""Errors that say what to write in place of a name from NumPy, JAX or PyTorch, or of a mistyped one."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from einloom._errors import DTypeError, Error, caller_location, located
from einloom._tensor.spelling_table import KEYWORDS, OPTIONS_WE_LACK, OUR_SPELLINGS

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_TENSOR = "Tensor"
_PLACES = "el", "el.nn", "el.random", "el.linalg", "el.tree", "el.optim", "el.debug", _TENSOR


class MissingName(Error, AttributeError):
    """Its message is worked out only when it is read, so that `hasattr` stays quick and imports nothing."""

    def __init__(self, owner: str, name: str) -> None:
        """`owner` is "Tensor" or the name of a module."""
        super().__init__(owner, name)

    def __str__(self) -> str:
        owner, name = self.args
        subject = f"'{owner}' object" if owner == _TENSOR else f"module '{owner}'"
        advice = None if name.startswith("_") else _advice(owner.replace("einloom", "el", 1), name)
        return f"{subject} has no attribute {name!r}" + (f"; {advice}" if advice else "")


def suggest_names(module: str) -> None:
    """Make a public module's missing attributes raise `MissingName`."""

    def missing(name: str) -> Any:
        raise MissingName(module, name)

    vars(importlib.import_module(module))["__getattr__"] = missing


def _advice(place: str, name: str) -> str | None:
    import difflib  # only an error needs it

    if known := _known_advice(place, name):
        return known
    if place == _TENSOR and name.endswith("_"):
        instead = _known_advice(place, name[:-1])
        return "tensors never change in place, so keep the result" + (f": {instead}" if instead else "")
    own = _names_in(place)
    if close := difflib.get_close_matches(name, own, n=3, cutoff=0.75):
        return f"did you mean {' or '.join(_written(place, match) for match in close)}?"
    others = {name for other in _PLACES for name in (*_names_in(other), *_table(other))}
    close = difflib.get_close_matches(name, sorted(others), n=1, cutoff=0.85)
    return f"if you meant {close[0]}, {_known_advice(place, close[0])}" if close else None


def _known_advice(place: str, name: str) -> str | None:
    """For a name that the table has, or that einloom has elsewhere. What was meant for `place` comes first."""
    if name in _table(place):
        return _table(place)[name]
    for other in (place, *_PLACES):
        if name in _names_in(other):
            kind = "the function " if place == _TENSOR and other != _TENSOR else ""
            return f"use {kind}{_written(other, name)}"
    return next((_table(other)[name] for other in _PLACES if name in _table(other)), None)


def _written(place: str, name: str) -> str:
    return f"x.{name}" if place == _TENSOR else f"{place}.{name}"


@functools.cache
def _table(place: str) -> dict[str, str]:
    return {name: advice for names, advice in OUR_SPELLINGS.get(place, {}).items() for name in names.split()}


def _names_in(place: str) -> list[str]:
    found: Any = importlib.import_module("einloom")  # by name, since it is built on this package
    if place != "el":
        found = getattr(found, place.removeprefix("el."), None)
    return [name for name in dir(found) if not name.startswith("_")]


def explains_keywords(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Answer another library's keyword, such as PyTorch's `dim`, with the one that `function` has for it."""

    @functools.wraps(function)
    def explaining(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        for keyword, given in keywords.items():
            if keyword not in _parameters_of(function):
                raise _refusal(function, f"has no argument {keyword!r}; {_keyword_advice(function, keyword)}")
            if keyword == "out" and given is not None:
                raise _refusal(function, "cannot write into out=; use its result")
        return function(*arguments, **keywords)

    return explaining


@functools.cache
def _parameters_of(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _refusal(function: Callable[..., object], problem: str) -> DTypeError:
    return DTypeError(located(f"{function.__name__} {problem}", caller_location()))


def _keyword_advice(function: Callable[..., object], keyword: str) -> str:
    if advice := OPTIONS_WE_LACK.get((function.__name__, keyword)):
        return advice
    own = [name for name in _parameters_of(function) if name != "self"]
    ours = next((choice for choice in KEYWORDS.get(keyword, ()) if choice in own), None)
    return f"write {ours}=" if ours else f"its arguments are {', '.join(own)}"
