"""Which arguments of a jitted function stay Python values, whether they come by position or by keyword."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from einloom._tensor.values.arguments import argument_error
from einloom._transforms.tracing import as_numbers

_Parameter = inspect.Parameter


def static_parameters(
    f: Callable[..., Any], argnums: int | Iterable[int], argnames: str | Iterable[str]
) -> tuple[tuple[int, ...], dict[str, int | None]]:
    """The numbers of those that can only come by position, and the names of the rest, each with any position."""
    numbers, names = as_numbers("static_argnums", argnums), _as_names(argnames)
    if len(set(numbers)) < len(numbers):
        _refuse(f"static_argnums={numbers} lists an argument twice")
    try:
        parameters = list(inspect.signature(f).parameters.values()) if numbers or names else []
    except (TypeError, ValueError):  # as for some built-in functions
        return numbers, dict.fromkeys(names)
    only_positional, named = list(numbers), dict[str, int | None]()
    for position, parameter in enumerate(parameters):
        if parameter.kind == _Parameter.POSITIONAL_OR_KEYWORD and (position in numbers or parameter.name in names):
            named[parameter.name] = position
        elif parameter.kind == _Parameter.POSITIONAL_ONLY and parameter.name in names:
            only_positional.append(position)
    listed = [p.name for p in parameters if p.kind not in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)]
    takes_any = any(parameter.kind == _Parameter.VAR_KEYWORD for parameter in parameters)
    for name in names:
        if name not in listed and not takes_any:
            _refuse(f'static_argnames has "{name}", which is no parameter of the function; it has {listed}')
        named.setdefault(name, None)
    return tuple(number for number in dict.fromkeys(only_positional) if number not in named.values()), named


def _as_names(argnames: Any) -> tuple[str, ...]:
    names = tuple(argnames) if isinstance(argnames, Iterable) and not isinstance(argnames, str) else (argnames,)
    if not all(isinstance(name, str) for name in names):
        _refuse(f"static_argnames must be a string or a tuple of strings, not {argnames!r}; use static_argnums")
    return names


def refuse_unhashable(statics: Mapping[int | str, Any], error: TypeError) -> NoReturn:
    """`statics` has each static argument under its name or number. If none is at fault, a dataclass's field is."""
    message = f"static arguments and static fields must be hashable ({error})"
    for label, value in statics.items():
        try:
            hash(value)
        except TypeError:
            message += f"; argument {label!r} is a {type(value).__name__}, so pass a tuple or do not mark it static"
            break
    _refuse(message)


def _refuse(message: str) -> NoReturn:
    raise argument_error(message) from None
