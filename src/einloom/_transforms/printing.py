"""`debug.print`: a format string is taken apart while tracing, and only its tensors are left for run time."""

from __future__ import annotations

import string
import uuid
from typing import Any

import numpy as np

from einloom._control.printing import Blank, Print
from einloom._errors import ArgumentError
from einloom._ir.builder import emit
from einloom._ir.value import Value
from einloom._tensor.tensor import Tensor, as_tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.dynamic import DynamicExtent
from einloom._tensor.values.operands import dtype_error
from einloom._trees import flatten, unflatten

_PARSER = string.Formatter()


def debug_print(text: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `text.format(*args, **kwargs)` to stdout each time that the program gets here, with the tensors' values.

    A format spec applies to each element of a tensor. Anything but a tensor is formatted while tracing.
    """
    if not isinstance(text, str):
        raise dtype_error(f'debug.print needs a format string first, as in "x is {{}}", not a {type(text).__name__}')
    template = _Template(text, args, kwargs)
    emit(Print(tuple(template.pieces)), *template.operands)


def _is_tensor(leaf: object) -> bool:
    return isinstance(leaf, Tensor | DynamicExtent)


class _Mark(str):
    """Stands for a tensor while the tree around it becomes text."""

    __slots__ = ()
    __repr__ = str.__str__


class _Template:
    def __init__(self, text: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.pieces: list[str | Blank] = []
        self.operands: list[Value] = []
        self._text = text
        self._given: dict[str, Any] = {**kwargs, **{str(i): argument for i, argument in enumerate(args)}}
        self._unused = dict.fromkeys(self._given)
        self._unused.pop("ordered", None)  # JAX's way to ask for what always holds here
        self._automatic, self._numbered = 0, False
        for literal, name, spec, conversion in self._parsed(text):
            self.pieces.append(literal)
            if name is not None:
                self._add(self._argument(name), self._resolved(spec or ""), conversion)
        if self._unused:
            raise self._refuse(f"has no field for the argument {next(iter(self._unused))}")

    def _refuse(self, problem: str) -> ArgumentError:
        return argument_error(f"debug.print: the format {self._text!r} {problem}")

    def _parsed(self, text: str) -> list[tuple[str, str | None, str | None, str | None]]:
        try:
            return list(_PARSER.parse(text))
        except ValueError as error:
            raise self._refuse(f"is malformed ({error}); write a brace as {{{{ or }}}}") from None

    def _argument(self, name: str) -> Any:
        if "." in name or "[" in name:
            raise self._refuse(f"looks inside an argument with {{{name}}}; pass that part as an argument of its own")
        self._numbered |= name.isdecimal()
        if not name:
            name, self._automatic = str(self._automatic), self._automatic + 1
        if self._numbered and self._automatic:
            raise self._refuse("mixes {} with numbered fields; number all or none")
        if name not in self._given:
            raise self._refuse(f"needs the argument {name}, which was not given")
        self._unused.pop(name, None)
        return self._given[name]

    def _resolved(self, spec: str) -> str:
        """With the fields inside it filled in, as in `{:.{digits}f}`."""
        parts = []
        for literal, name, inner_spec, conversion in self._parsed(spec):
            argument = "" if name is None else self._argument(name)
            if _is_tensor(argument):
                raise self._refuse(f"has a tensor inside the spec {spec!r}; use a Python value there")
            parts += [literal, self._formatted(argument, inner_spec or "", conversion)]
        return "".join(parts)

    def _formatted(self, value: Any, spec: str, conversion: str | None) -> str:
        try:
            return format(_PARSER.convert_field(value, conversion), spec)
        except (TypeError, ValueError, OverflowError, MemoryError) as error:
            raise self._refuse(f"does not suit a value of type {type(value).__name__}: {error}") from None

    def _add(self, argument: Any, spec: str, conversion: str | None) -> None:
        if isinstance(argument, np.ndarray) and argument.dtype.kind in "biuf":
            self.pieces.append(self._blank(argument, spec, conversion).filled(argument))
            return
        leaves, structure = flatten(argument)
        if not any(map(_is_tensor, leaves)):
            self.pieces.append(self._formatted(argument, spec, conversion))
            return
        mark = uuid.uuid4().hex
        marked = [_Mark(f"{mark}{i}{mark}") if _is_tensor(leaf) else leaf for i, leaf in enumerate(leaves)]
        text = self._formatted(unflatten(structure, marked), "", conversion)
        for position, part in enumerate(text.split(mark)):
            if position % 2 == 0:
                self.pieces.append(part)
                continue
            value = as_tensor(leaves[int(part)])._value
            self.pieces.append(self._blank(value, spec, conversion))
            self.operands.append(value)

    def _blank(self, like: Any, spec: str, conversion: str | None) -> Blank:
        """For the next operand. The spec is tried now, so that a mistake does not wait for run time."""
        self._formatted(np.zeros((), like.dtype).item(), spec, conversion)
        return Blank(len(self.operands), spec, as_text=conversion is not None)
