"""Matching tensors, from a checkpoint or from the caller, to the parameters that an architecture needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._engine.stepper import Params
from einloom._errors import ArgumentError, CheckpointError, DTypeError, ShapeError, warn
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.experts import StackedTensor, with_stacks
from einloom._formats.gguf.presenting import PresentedTensor, refuse_unknown
from einloom._formats.safetensors import StoredTensor
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._quantisers.rows import quantise
from einloom._storage.block_table import FORMATS
from einloom._storage.dtypes import FLOAT32
from einloom._storage.encoding import Encoding
from einloom._storage.quantised_storage import QuantisedStorage
from einloom._tensor.borrowing import adopt
from einloom.models._architecture.base import Architecture
from einloom.models._quantising import Quantised, choose_formats, quantised_as

WEIGHT_DTYPES = ("float16", "bfloat16", "float32")
# The blocks of Qwen3.5's out_proj in a GGUF file run along its inputs in an order that two axes cannot express. So that
# matrix is held with its inputs split as the family splits them, and with its blocks along these axes.
SWAPPED_DEPTH = (2, 1, 3)

_SPLIT_INPUTS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("embed", "values_dim"): ("embed", "key_heads", "group", "value_dim")
}
_SMALLEST_MAPPED = 64 << 10  # a norm's weight, left in the file, would keep megabytes around it resident
_SAME_MODEL = "the weights and the config must come from the same model"


class Mapped(NamedTuple):
    architecture: Architecture  # with its head tied, and its shards' steps, as the weights say
    params: Params  # still in their file
    stored_names: dict[str, str]
    other_heads: dict[str, StoredTensor]


def map_params(checkpoint: Checkpoint, architecture: Architecture, quantize: str | None) -> Mapped:
    stored = with_stacks(checkpoint.map_weights())
    is_stacked = any(isinstance(tensor, StackedTensor) for tensor in stored.values())
    architecture = replace(architecture, stores_experts_apart=is_stacked)
    architecture = _settle_ties(architecture, stored)
    found, stored_names = {}, {}
    for name, axes in architecture.param_shapes():
        if (spelling := _spelling(architecture, name, stored)) is None:
            raise CheckpointError(
                f"{checkpoint.folder} lacks the tensor {name!r}, which its config calls for; {_SAME_MODEL}"
            )
        found[name], stored_names[name] = stored.pop(spelling), spelling
        _check(found[name], axes, "its config", _SAME_MODEL)

    formats = choose_formats(architecture, quantize, found)
    params = {
        name: _quantised(found[name], axes, formats[name]) if name in formats else _floats(found[name], axes)
        for name, axes in architecture.param_shapes()
    }
    if converted := sorted({tensor.dtype_code for tensor in found.values() if tensor.is_converted}):
        outcome = f"and then quantised as {quantize}" if quantize else 'in memory; quantize="q8_0" keeps them small'
        message = f"{checkpoint.folder}: its {', '.join(converted)} tensors are converted to float32 {outcome}"
        warn(message)

    leftovers = architecture.family.leftovers
    heads = {name: tensor for name, tensor in stored.items() if architecture.names.is_unused(name)}
    if unused := [name for name in stored if name not in heads and not name.endswith(leftovers)]:
        if isinstance(tensor := stored[unused[0]], PresentedTensor):  # llama.cpp would use it, or refuse it
            refuse_unknown(tensor)
        message = f"{checkpoint.folder}: its config has no use for {len(unused)} stored tensors, such as {unused[0]!r}"
        warn(message)
    return Mapped(quantised_as(architecture, formats), params, stored_names, heads)


def stored_weight(weight: StoredTensor, axes: Mapping[str, int], authority: str, way_out: str) -> Tensor:
    """The tensor, still in its file, if it has the shape that `authority` calls for."""
    _check(weight, axes, authority, way_out)
    return _floats(weight, axes)


def conform_params(
    params: object, architecture: Architecture, stored_names: Mapping[str, str], dtypes: tuple[str, ...]
) -> Params:
    """The caller's parameters, checked, under the architecture's names and with their axes named and in order."""
    if not isinstance(params, Mapping):
        raise DTypeError(f"params must be a dict like model.params, not {type(params).__name__}")
    shapes = {stored_names.get(name, name): (name, axes) for name, axes in architecture.param_shapes()}
    if unknown := [key for key in params if key not in shapes]:
        raise ArgumentError(f"params has {unknown[0]!r}, which this model does not; use the keys of model.params")
    conformed = {}
    for key, (name, axes) in shapes.items():
        if key not in params:
            raise ArgumentError(f"params lacks {key!r}; to change only some, pass model.params | changes")
        weight = params[key] if isinstance(params[key], Tensor) else el.tensor(params[key])
        if weight.names is None and weight.shape == tuple(axes.values()):
            weight = weight.named(*axes)
        is_split = weight.names is not None and weight.names == _SPLIT_INPUTS.get(tuple(axes))
        if not is_split and (weight.names is None or dict(weight.sizes) != axes):
            found = list(weight.shape) if weight.names is None else _describe(weight.sizes)
            raise ShapeError(f"params[{key!r}] is {found}, but the model needs {_describe(axes)}")
        if weight.dtype.name not in dtypes:
            raise DTypeError(f"params[{key!r}] is {weight.dtype}; convert it to one of {', '.join(dtypes)}")
        conformed[name] = weight if is_split or weight.names == tuple(axes) else weight.transpose(*axes)
    return conformed


def _check(weight: StoredTensor, axes: Mapping[str, int], authority: str, way_out: str) -> None:
    if weight.shape != tuple(axes.values()):
        raise CheckpointError(
            f"{weight.path}: {weight.name!r} has shape {list(weight.shape)}, but {authority} calls for "
            f"{_describe(axes)}; {way_out}"
        )
    if weight.dtype.name not in WEIGHT_DTYPES:
        choices = ", ".join(WEIGHT_DTYPES)
        raise CheckpointError(f"{weight.path}: {weight.name!r} is {weight.dtype}; use {choices} weights")


def _floats(weight: StoredTensor, axes: Mapping[str, int]) -> Tensor:
    array = np.ascontiguousarray(weight.array())
    if array.nbytes >= _SMALLEST_MAPPED:
        return adopt(array, names=tuple(axes), release=weight.release)
    copy = el.tensor(array, names=tuple(axes))
    weight.release()
    return copy


def _quantised(weight: StoredTensor, axes: Mapping[str, int], how: Quantised) -> Tensor:
    format_, pager = FORMATS[how.format], weight.release
    depth_axis = len(axes) - (1 if how.depth_last else 2)
    encoding, depth = Encoding(format_, axes=(depth_axis,)), weight.shape[depth_axis]
    shape, names = weight.shape, tuple(axes)
    if weight.block_format == how.format:
        if isinstance(weight, PresentedTensor) and weight.keeps_column_order:
            key_heads, group, value_dim, _ = weight.link.columns
            shape, names = (shape[0], key_heads, group, value_dim), _SPLIT_INPUTS[names]
            encoding = Encoding(format_, SWAPPED_DEPTH)
        rows = weight.raw().reshape(-1, depth // format_.block, format_.bytes)
        storage = QuantisedStorage(rows, shape, encoding, pager, origin=f"{weight.path}: {weight.name!r}")
    else:
        source = np.moveaxis(weight.array(), depth_axis, -1).reshape(-1, depth)
        storage = QuantisedStorage(source, weight.shape, encoding, pager, quantise)
        if source.flags.writeable:
            storage.host_bytes()  # a converted copy must not wait in memory with all the others
    return Tensor(Value(TensorType(FLOAT32, shape, names), None, storage))


def _spelling(architecture: Architecture, name: str, stored: Mapping[str, StoredTensor]) -> str | None:
    return next((spelling for spelling in architecture.names.spellings(name) if spelling in stored), None)


def _settle_ties(architecture: Architecture, stored: dict[str, StoredTensor]) -> Architecture:
    """A tied matrix may be stored under either name or both. Two that differ stay untied, as in Transformers."""
    for alias, name in architecture.aliases.items():
        if (head := _spelling(architecture, alias, stored)) is None:
            continue
        table = stored.setdefault(_spelling(architecture, name, stored) or name, stored[head])
        if table is not stored[head] and not same_values(table, stored[head]):
            return architecture.untied()
        del stored[head]
    return architecture


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.dtype_code, first.shape) != (second.dtype_code, second.shape):
        return False
    a, b = first.raw(), second.raw()
    block = 1 << 22
    for start in range(0, a.size, block):
        same = np.array_equal(a[start : start + block], b[start : start + block])
        first.release()
        second.release()
        if not same:
            return False
    return True


def _describe(axes: Mapping[str, object]) -> str:
    return "[" + ", ".join(f"{axis}={extent}" for axis, extent in axes.items()) + "]"
