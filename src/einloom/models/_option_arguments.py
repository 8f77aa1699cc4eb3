"""Gives a method that takes `(prompt, options)` the fields of `Options` as its arguments, so they are written once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, Protocol, overload

from einloom._engine.answer import Completion
from einloom._engine.options import Options
from einloom._text.messages import Message

OnePrompt = str | Sequence[Message] | Sequence[int]
P = ParamSpec("P")


def takes_fields_of(options_type: Callable[P, Options]) -> _Decorator[P]:
    fields = inspect.signature(options_type).parameters.values()

    def decorate(method: Callable[..., Any]) -> Any:
        own = inspect.signature(method)
        signature = own.replace(parameters=[own.parameters["self"], own.parameters["prompt"], *fields])

        @functools.wraps(method)
        def with_fields(*args: Any, **kwargs: Any) -> Any:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{method.__qualname__}() {error}") from None
            model, prompt = given.pop("self"), given.pop("prompt")
            return method(model, prompt, options_type(**given))  # type: ignore[call-arg]

        with_fields.__signature__ = signature  # type: ignore[attr-defined]
        return with_fields

    return decorate


# What a type checker sees of the decorated methods.


class _GenerateMethod(Protocol[P]):
    # A string is also a sequence of strings, so the first match has to decide.
    @overload
    def __call__(self, prompt: OnePrompt, *args: P.args, **kwargs: P.kwargs) -> Completion: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, prompt: Sequence[OnePrompt], *args: P.args, **kwargs: P.kwargs) -> list[Completion]: ...


class _StreamMethod(Protocol[P]):
    def __call__(self, prompt: OnePrompt, *args: P.args, **kwargs: P.kwargs) -> Iterator[str]: ...


class _Decorator(Protocol[P]):
    @overload
    def __call__(self, method: Callable[..., Iterator[str]]) -> _StreamMethod[P]: ...

    @overload
    def __call__(self, method: Callable[..., Completion | list[Completion]]) -> _GenerateMethod[P]: ...
