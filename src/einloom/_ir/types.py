"""The type of a value: dtype, shape, axis names and block format."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from einloom._ir.extents import Binding, Extent, Shape, product, substitute
from einloom._storage.dtypes import DType
from einloom._storage.encoding import Encoding

Names: TypeAlias = tuple[str, ...] | None


@dataclass(frozen=True, slots=True, repr=False)
class TensorType:
    dtype: DType
    shape: Shape
    names: Names = None
    _encoding: Encoding | None = None  # of a quantised tensor, and of the views of it that keep its blocks

    def __repr__(self) -> str:
        held = f" in {self._encoding.format}" if self._encoding else ""
        return f"{self.dtype}{describe_axes(self)}{held}"


def with_encoding(type_: TensorType, encoding: Encoding | None) -> TensorType:
    return type_ if type_._encoding == encoding else replace(type_, _encoding=encoding)


def describe_axes(type_: TensorType) -> str:
    if type_.names is None:
        return f"[{', '.join(map(str, type_.shape))}]"
    return f"[{', '.join(n if n == str(e) else f'{n}={e}' for n, e in zip(type_.names, type_.shape))}]"


def nbytes(type_: TensorType) -> Extent:
    return product(type_.shape) * type_.dtype.itemsize


def bind_type(type_: TensorType, binding: Binding) -> TensorType:
    return TensorType(type_.dtype, tuple(substitute(e, binding) for e in type_.shape), type_.names, type_._encoding)


def select_axes(type_: TensorType, axes: Iterable[int]) -> TensorType:
    """The type with only `axes`, in that order."""
    kept = tuple(axes)
    names = tuple(type_.names[axis] for axis in kept) if type_.names and kept else None
    encoding = type_._encoding and type_._encoding.selected(kept)
    return TensorType(type_.dtype, tuple(type_.shape[axis] for axis in kept), names, encoding)


def distinct_names(names: Iterable[str | None]) -> Names:
    """`names` if they can label a tensor: all present and all different."""
    listed = list(names)
    present = tuple(name for name in listed if name is not None)
    return present if present and len(set(present)) == len(listed) else None
