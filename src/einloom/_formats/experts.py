"""Stacks of experts' matrices, from the other forms in which safetensors files hold them, and back."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einloom._errors import CheckpointError
from einloom._formats.deferred import Deferred
from einloom._formats.safetensors import StoredTensor
from einloom._records import record
from einloom._storage.allocation import allocate_pages
from einloom._storage.block_rows import dequantise
from einloom._storage.block_table import FORMATS
from einloom._storage.dtypes import BYTE, FLOAT32

_MXFP4 = FORMATS["mxfp4"]
_CODE_BYTES = _MXFP4.block // 2
# A stack, and the layers of one expert that lie in each of its matrices.
_LAYERS_IN = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STACK = re.compile(rf"(.*\.experts)\.({'|'.join(_LAYERS_IN)})")
_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.down_proj\.weight")


@record
class StackedTensor(StoredTensor):
    """Tensors of one type, laid end to end. Reading it makes a copy."""

    parts: tuple[StoredTensor, ...]

    def raw(self) -> NDArray[np.uint8]:
        joined, start = allocate_pages((sum(part.stop - part.start for part in self.parts),), BYTE), 0
        for part in self.parts:
            joined[start : start + part.stop - part.start] = part.raw()
            start += part.stop - part.start
            part.release()
        return joined


@record
class Mxfp4Stack(StoredTensor):
    """gpt-oss's [expert, inputs, outputs], whose file has the codes of [expert, outputs, inputs] and their scales."""

    scales: StoredTensor

    @property
    def dtype(self) -> np.dtype[Any]:
        return FLOAT32

    @property
    def block_format(self) -> str:
        return _MXFP4.name

    def raw(self) -> NDArray[np.uint8]:
        """GGML's blocks, where a byte has two codes that are half a block apart instead of neighbours."""
        codes, scales = super().raw().reshape(self.shape[0], -1, _CODE_BYTES), self.scales.raw()
        blocks = allocate_pages((*codes.shape[:2], _MXFP4.bytes), BYTE)
        blocks[..., 0] = scales.reshape(codes.shape[:2])
        for own, pairs in zip(blocks, codes):
            first, second = np.split(pairs, 2, axis=-1)
            own[:, 1::2], own[:, 2::2] = first & 15 | second << 4, first >> 4 | second & 240
        self.release()
        return blocks.reshape(-1)

    def array(self) -> NDArray[np.float32]:
        experts, inputs, outputs = self.shape
        values = dequantise(self.raw().reshape(experts * outputs, -1, _MXFP4.bytes), _MXFP4)
        return values.reshape(experts, outputs, inputs).swapaxes(1, 2)


def with_stacks(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """With each stack as one tensor, under the name that it has in Transformers' modules."""
    tensors = dict(stored)
    for name in stored:
        if first := _FIRST_EXPERT.fullmatch(name):
            for stack, layers in _LAYERS_IN.items():
                tensors |= _stacked(tensors, first[1], stack, layers)
        elif _STACK.fullmatch(stack := name.removesuffix("_blocks")) and f"{stack}_scales" in tensors:
            tensors[stack] = _from_mxfp4(stack, tensors.pop(name), tensors.pop(f"{stack}_scales"))
    return tensors


def apart(weights: Mapping[str, Deferred]) -> dict[str, Deferred]:
    """With each stack as the layers of its experts."""

    @lru_cache(maxsize=len(_LAYERS_IN))  # a block's layers are written one after another
    def read_stack(name: str) -> NDArray[Any]:
        return weights[name].read()

    def read(name: str, expert: int, rows: slice) -> NDArray[Any]:
        return read_stack(name)[expert, rows]

    separate = {}
    for name, weight in weights.items():
        if not (found := _STACK.fullmatch(name)):
            separate[name] = weight
            continue
        layers, (experts, outputs, inputs) = _LAYERS_IN[found[2]], weight.shape
        height = outputs // len(layers)
        for expert, (part, layer) in product(range(experts), enumerate(layers)):
            own = partial(read, name, expert, slice(part * height, (part + 1) * height))
            separate[f"{found[1]}.{expert}.{layer}.weight"] = Deferred((height, inputs), weight.dtype, own)
    return separate


def as_mxfp4(name: str, shape: tuple[int, ...], read_blocks: Callable[[], NDArray[np.uint8]]) -> dict[str, Deferred]:
    """A stack that is held in GGML's blocks, as gpt-oss's files have it."""
    experts, inputs, outputs = shape
    grid = experts, outputs, inputs // _MXFP4.block

    def codes() -> NDArray[np.uint8]:
        even, odd = (read_blocks().reshape(*grid, -1)[..., start::2] for start in (1, 2))
        return np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 240], axis=-1)

    return {
        f"{name}_blocks": Deferred((*grid, _CODE_BYTES), BYTE, codes),
        f"{name}_scales": Deferred(grid, BYTE, lambda: read_blocks().reshape(*grid, -1)[..., 0]),
    }


def _stacked(
    tensors: dict[str, StoredTensor], owner: str, stack: str, layers: tuple[str, ...]
) -> dict[str, StoredTensor]:
    """Takes its parts out of `tensors`."""
    parts: list[StoredTensor] = []
    for expert in range(len(tensors)):
        names = [f"{owner}.{expert}.{layer}.weight" for layer in layers]
        if not any(name in tensors for name in names):
            break
        if missing := [name for name in names if name not in tensors]:
            path = tensors[min(set(names) - set(missing))].path
            raise CheckpointError(f"{path.parent} lacks the tensor {missing[0]!r}; fetch the checkpoint again")
        parts += map(tensors.pop, names)
    if not parts:
        return {}
    first, name = parts[0], f"{owner}.{stack}"
    for part in parts:
        if (part.dtype_code, part.shape) != (first.dtype_code, first.shape) or len(part.shape) != 2:
            raise CheckpointError(
                f"{part.path}: {part.name!r} is {part.dtype_code} {list(part.shape)}, but a layer's experts must be "
                f"matrices of one type and shape, and the first is {first.dtype_code} {list(first.shape)}"
            )
    shape = len(parts) // len(layers), len(layers) * first.shape[0], first.shape[1]
    return {name: StackedTensor(**_fields(first, name, shape), parts=tuple(parts))}


def _from_mxfp4(name: str, codes: StoredTensor, scales: StoredTensor) -> Mxfp4Stack:
    fits = len(scales.shape) == 3 and codes.shape == (*scales.shape, _CODE_BYTES)
    are_bytes = all(x.dtype_code == "U8" and x.stop - x.start == math.prod(x.shape) > 0 for x in (codes, scales))
    if not (fits and are_bytes):
        raise CheckpointError(
            f"{codes.path}: {codes.name!r} is {codes.dtype_code} {list(codes.shape)} and its scales are "
            f"{scales.dtype_code} {list(scales.shape)}, which is not MXFP4; fetch the checkpoint again"
        )
    experts, outputs, blocks = scales.shape
    shape = experts, blocks * _MXFP4.block, outputs
    return Mxfp4Stack(**_fields(codes, name, shape), scales=scales)


def _fields(like: StoredTensor, name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    return {field.name: getattr(like, field.name) for field in fields(StoredTensor)} | {"name": name, "shape": shape}
