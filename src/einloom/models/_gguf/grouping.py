"""Fusing and cutting tensors on their way to a file, as llama.cpp's converter does."""

from __future__ import annotations

from functools import partial
from itertools import accumulate

import numpy as np

from einloom._formats.gguf.architectures.base import GgufArchitecture
from einloom._formats.gguf.links import row_axis_of
from einloom._formats.gguf.writer import PendingTensor
from einloom._storage.dtypes import Array
from einloom._storage.layouts import slice_along


def regrouped(tensors: list[PendingTensor], architecture: GgufArchitecture) -> list[PendingTensor]:
    """In the same order. Parts that differ in type stay apart, which llama.cpp loads too."""
    named = {tensor.name: tensor for tensor in tensors}
    replacements: dict[str, list[PendingTensor]] = {}
    for block in range(architecture.blocks):
        for fused in architecture.fused_tensors(block):
            for suffix in (".weight", ".bias"):
                whole = f"blk.{block}.{fused.whole}{suffix}"
                heights = {f"blk.{block}.{part}{suffix}": height for part, height in fused.parts.items()}
                if whole in named and not fused.is_written_whole:
                    replacements[whole] = _cut(named[whole], heights)
                elif fused.is_written_whole and not fused.is_whole_in_checkpoint and heights.keys() <= named.keys():
                    parts = [named[name] for name in heights]
                    if len({part.dtype_code for part in parts}) == 1:
                        replacements |= {part.name: [] for part in parts} | {parts[0].name: [_joined(whole, parts)]}
    return [written for tensor in tensors for written in replacements.get(tensor.name, [tensor])]


def _cut(whole: PendingTensor, heights: dict[str, int]) -> list[PendingTensor]:
    axis, total = _row_axis(whole), sum(heights.values())
    made: list[Array] = []  # the parts are written one after another, and share the work

    def read(span: range) -> Array:
        if not made:
            made.append(whole.read())
        part = slice_along(made[0], axis, span)
        if span.stop == total:
            made.clear()
        return part

    spans = [range(stop - height, stop) for height, stop in zip(heights.values(), accumulate(heights.values()))]
    return [
        whole._replace(name=name, shape=_with_rows(whole, len(span)), read=partial(read, span))
        for name, span in zip(heights, spans)
    ]


def _joined(name: str, parts: list[PendingTensor]) -> PendingTensor:
    axis = _row_axis(parts[0])

    def read() -> Array:
        return np.concatenate([part.read() for part in parts], axis)

    def release() -> None:
        for part in parts:
            part.release()

    shape = _with_rows(parts[0], sum(part.shape[axis] for part in parts))
    return PendingTensor(name, parts[0].dtype_code, shape, read, release)


def _row_axis(tensor: PendingTensor) -> int:
    return row_axis_of(tensor.name, len(tensor.shape)) % len(tensor.shape)


def _with_rows(tensor: PendingTensor, rows: int) -> tuple[int, ...]:
    axis = _row_axis(tensor)
    return (*tensor.shape[:axis], rows, *tensor.shape[axis + 1 :])
