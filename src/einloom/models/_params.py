"""Matching tensors, from a checkpoint or from the caller, to the parameters that a decoder needs."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._checkpoints.checkpoint import Checkpoint
from einloom._checkpoints.tensor_file import StoredTensor
from einloom._errors import ArgumentError, CheckpointError, DTypeError, ShapeError
from einloom._generation.stepper import Params
from einloom._tensor.creation import adopt
from einloom.models._decoder import Decoder

WEIGHT_DTYPES = ("float16", "bfloat16", "float32")

# Older versions of Transformers saved these, although they follow from the config.
_LEFTOVER_BUFFERS = (".rotary_emb.inv_freq",)
_SMALLEST_MAPPED = 64 << 10  # a norm's weight, left in the file, would keep megabytes around it resident
_SAME_MODEL = "the weights and the config must come from the same model"


def map_params(checkpoint: Checkpoint, decoder: Decoder) -> tuple[Decoder, Params]:
    """The checkpoint's weights, still in their file, and the decoder with its head tied as they say."""
    stored = checkpoint.map_weights()
    if decoder.tied_head:
        decoder = _settle_tied_head(decoder, stored)
    params = {}
    for name, axes in decoder.param_shapes():
        if name not in stored:
            raise CheckpointError(
                f"{checkpoint.folder} lacks the tensor {name!r}, which its config.json calls for; {_SAME_MODEL}"
            )
        params[name] = stored_weight(stored.pop(name), axes, "config.json", _SAME_MODEL)

    if unused := [name for name in stored if not name.endswith(_LEFTOVER_BUFFERS)]:
        message = f"{checkpoint.folder}: config.json has no use for {len(unused)} stored tensors, such as {unused[0]!r}"
        warnings.warn(message, stacklevel=4)
    return decoder, params


def stored_weight(weight: StoredTensor, axes: Mapping[str, int], authority: str, way_out: str) -> Tensor:
    """The tensor, still in its file, if it has the shape that `authority` calls for."""
    if weight.shape != tuple(axes.values()):
        raise CheckpointError(
            f"{weight.path}: {weight.name!r} has shape {list(weight.shape)}, but {authority} calls for "
            f"{_describe(axes)}; {way_out}"
        )
    array = weight.array()
    if array.dtype.name not in WEIGHT_DTYPES:
        choices = ", ".join(WEIGHT_DTYPES)
        raise CheckpointError(f"{weight.path}: {weight.name!r} is {array.dtype}; use {choices} weights")
    if array.nbytes >= _SMALLEST_MAPPED:
        return adopt(array, names=tuple(axes), release=weight.release)
    copy = el.tensor(array, names=tuple(axes))
    weight.release()
    return copy


def conform_params(params: object, decoder: Decoder, dtypes: tuple[str, ...]) -> Params:
    """The caller's parameters, checked and with their axes named and ordered as in the checkpoint."""
    if not isinstance(params, Mapping):
        raise DTypeError(f"params must be a dict like model.params, not {type(params).__name__}")
    shapes = dict(decoder.param_shapes())
    if unknown := [name for name in params if name not in shapes]:
        raise ArgumentError(f"params has {unknown[0]!r}, which this model does not; use the keys of model.params")
    conformed = {}
    for name, axes in shapes.items():
        if name not in params:
            raise ArgumentError(f"params lacks {name!r}; to change only some, pass model.params | changes")
        weight = params[name] if isinstance(params[name], Tensor) else el.tensor(params[name])
        if weight.names is None and weight.shape == tuple(axes.values()):
            weight = weight.named(*axes)
        if weight.names is None or dict(weight.sizes) != axes:
            found = list(weight.shape) if weight.names is None else _describe(weight.sizes)
            raise ShapeError(f"params[{name!r}] is {found}, but the model needs {_describe(axes)}")
        if weight.dtype.name not in dtypes:
            raise DTypeError(f"params[{name!r}] is {weight.dtype}; convert it to one of {', '.join(dtypes)}")
        conformed[name] = weight if weight.names == tuple(axes) else weight.transpose(*axes)
    return conformed


def _settle_tied_head(decoder: Decoder, stored: dict[str, StoredTensor]) -> Decoder:
    """A tied matrix may be stored under either name or both. Two that differ stay untied, as in Transformers."""
    embedding_name, head_name = f"{decoder.EMBEDDING}.weight", f"{decoder.HEAD}.weight"
    if head_name not in stored:
        return decoder
    embedding = stored.setdefault(embedding_name, stored[head_name])
    if embedding is not stored[head_name] and not _same_values(embedding, stored[head_name]):
        return dataclasses.replace(decoder, tied_head=False)
    del stored[head_name]
    return decoder


def _same_values(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.dtype_code, first.shape) != (second.dtype_code, second.shape):
        return False
    a, b = (tensor.array().reshape(-1).view(np.uint8) for tensor in (first, second))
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
