"""A GGUF file's tensors, under the names and in the forms that they had in the checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from einloom._errors import CheckpointError
from einloom._formats.gguf.architectures.base import GgufArchitecture
from einloom._formats.gguf.architectures.experts import GATE, GATE_UP, UP
from einloom._formats.gguf.file import GgufTensor
from einloom._formats.gguf.links import AxisSwap, FusedTensor, TensorLink, row_axis_of
from einloom._records import record
from einloom._storage.allocation import allocate_pages
from einloom._storage.block_table import FORMATS
from einloom._storage.dtypes import BYTE, FLOAT32

_Groups = dict[str, tuple[GgufTensor, ...]]  # the parts of each tensor, by the file's name for their whole


@record
class PresentedTensor(GgufTensor):
    """Its parts lie end to end along their outputs. If they differ in type, it is converted to floats."""

    parts: tuple[GgufTensor, ...]
    link: TensorLink

    @property
    def dtype(self) -> np.dtype[Any]:
        return super().dtype if self.link.values is None else FLOAT32

    @property
    def has_one_type(self) -> bool:
        return self.dtype_code == self.parts[0].dtype_code

    @property
    def keeps_column_order(self) -> bool:
        """Whether its blocks stay in the file's order, since the checkpoint's would cut through them."""
        return self.block_format is not None and self._block_columns is None

    def in_file_form(self) -> NDArray[Any]:
        """The floats or the blocks of parts that have one type."""
        return self._joined([part.contents() for part in self.parts])

    def raw(self) -> NDArray[np.uint8]:
        if self.block_format is None:
            return np.ascontiguousarray(self.array()).reshape(-1).view(BYTE)
        rows = self.link.rows.inverse.applied(self.in_file_form(), -2)
        if (columns := self._block_columns) is not None:
            rows = columns.inverse.applied(rows, -1)
        if rows.flags.writeable:  # a copy
            self.release()
        return rows.reshape(-1)

    def array(self) -> NDArray[Any]:
        arrays = [part.array().astype(self.dtype, copy=False) for part in self.parts]
        return self.link.from_file(self._joined(arrays), self._row_axis)

    def release(self) -> None:
        for part in self.parts:
            part.release()

    @property
    def _row_axis(self) -> int:
        return row_axis_of(self.name, len(self.parts[0].shape))

    @property
    def _block_columns(self) -> AxisSwap | None:
        format_ = FORMATS[self.dtype_code.lower()]
        return self.link.columns.of_blocks(format_.block, format_.bytes)

    def _joined(self, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        if len(arrays) == 1:
            return arrays[0]
        shape = _joined_shape([array.shape for array in arrays], self._row_axis)
        return np.concatenate(arrays, self._row_axis, out=allocate_pages(shape, arrays[0].dtype))


def needs_gate_apart(architecture: GgufArchitecture, stored: Mapping[str, GgufTensor]) -> bool:
    """Whether some block's gates and `up` differ in type, and all can be taken as two stacks."""
    names = [[f"blk.{block}.{half}.weight" for half in (GATE, UP)] for block in range(architecture.blocks)]
    if not all(name in stored and architecture.link_of(name) for pair in names for name in pair):
        return False
    return any(stored[gate].dtype_code != stored[up].dtype_code for gate, up in names)


def present_tensors(
    architecture: GgufArchitecture, stored: Mapping[str, GgufTensor], has_gate_apart: bool
) -> dict[str, PresentedTensor]:
    groups: _Groups = {name: (tensor,) for name, tensor in stored.items() if not architecture.is_extra(name)}
    for block in range(architecture.blocks):
        for fused in architecture.fused_tensors(block):
            if not (has_gate_apart and fused.whole == GATE_UP):
                _regroup(groups, fused, block, ".weight")
                _regroup(groups, fused, block, ".bias")
    presented: dict[str, PresentedTensor] = {}
    for name, parts in groups.items():
        usual, link = architecture.link_of(name) or refuse_unknown(parts[0])
        if usual in presented:
            refuse_unknown(parts[0])
        presented[usual] = _presented(parts, link)
    return presented


def refuse_unknown(tensor: GgufTensor) -> NoReturn:
    raise CheckpointError(f"{tensor.path} has the tensor {tensor.name!r}, whose mathematics einloom does not implement")


def _regroup(groups: _Groups, fused: FusedTensor, block: int, suffix: str) -> None:
    """Cuts the whole, or joins the parts, if the checkpoint has them the other way."""
    whole, *names = (f"blk.{block}.{module}{suffix}" for module in (fused.whole, *fused.parts))
    if not fused.is_whole_in_checkpoint:
        if whole in groups and not any(name in groups for name in names):
            pieces = _cut(groups.pop(whole)[0], list(fused.parts.values()))
            groups.update({name: (piece,) for name, piece in zip(names, pieces)})
    elif whole not in groups and all(name in groups for name in names):
        groups[whole] = tuple(groups.pop(name)[0] for name in names)
        first = groups[whole][0]
        for part, rows in zip(groups[whole], fused.parts.values()):
            _require_shape(part, _with_rows(first, rows))


def _cut(whole: GgufTensor, heights: list[int]) -> list[GgufTensor]:
    """Without a copy."""
    _require_shape(whole, (sum(heights),) if whole.name.endswith(".bias") else (sum(heights), whole.shape[-1]))
    row, rest = divmod(whole.stop - whole.start, sum(heights))
    if rest:  # a vector in blocks
        refuse_unknown(whole)
    stops = [whole.start + row * height for height in accumulate(heights)]
    return [
        replace(whole, shape=_with_rows(whole, height), start=stop - row * height, stop=stop)
        for height, stop in zip(heights, stops)
    ]


def _presented(parts: tuple[GgufTensor, ...], link: TensorLink) -> PresentedTensor:
    first = parts[0]
    axis = row_axis_of(first.name, len(first.shape))
    shape = _joined_shape([part.shape for part in parts], axis)
    if not (link.rows.fits(shape[axis]) and link.columns.fits(shape[-1])):
        raise CheckpointError(f"{first.path}: {first.name!r} has shape {list(first.shape)}, which its heads do not fit")
    dtype_code = " and ".join(dict.fromkeys(part.dtype_code for part in parts))
    place = first.mapping, first.start, first.stop
    return PresentedTensor(first.path, first.name, dtype_code, link.usual_shape(shape), *place, parts, link)


def _with_rows(tensor: GgufTensor, rows: int) -> tuple[int, ...]:
    shape = list(tensor.shape)
    shape[row_axis_of(tensor.name, len(shape))] = rows
    return tuple(shape)


def _joined_shape(shapes: list[tuple[int, ...]], axis: int) -> tuple[int, ...]:
    joined = list(shapes[0])
    joined[axis] = sum(shape[axis] for shape in shapes)
    return tuple(joined)


def _require_shape(tensor: GgufTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise CheckpointError(
            f"{tensor.path}: {tensor.name!r} has shape {list(tensor.shape)}, but its keys call for {list(shape)}"
        )
