"""How a real model is split, read off the partition pass's own analysis of its program."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import einloom as el
from einloom._compiler.partition.axes import SplitAxes
from einloom._engine.layer_state import DeclaredState, PagedState
from einloom._engine.stepper import trace_step
from einloom._formats.sources import open_config
from einloom._ir.extents import largest_size
from einloom._ir.graph import Graph
from einloom._ir.sharding import Sharding
from einloom._ir.value import Value
from einloom._ops.paged import PAGE
from einloom._storage.block_table import FORMATS
from einloom._storage.dtypes import as_dtype
from einloom._storage.layouts import Cut
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.decoder import Decoder
from einloom.models._architecture.encoder import Encoder
from einloom.models._architecture.image import ImageArchitecture, one_image
from einloom.models._architecture.roles import role_of
from einloom.models._params import WEIGHT_DTYPES
from einloom.models._quantising import Quantised, check_format, choose_formats, quantised_as
from einloom.models._registry import read_architecture


class SplitLayer(NamedTuple):
    role: str
    mode: str  # "column" or "row"
    axis: str
    sizes: tuple[int, ...]  # the shards' extents along it


class CachePart(NamedTuple):
    """What a layer keeps for a sequence."""

    sizes: tuple[int, ...]  # the bytes in each shard, for each token that counts
    most_tokens: int | None  # a window, or 1 for recurrent states


class ModelSplit(NamedTuple):
    dtype: str  # of the matrices
    context_length: int
    weights: tuple[int, ...]  # the bytes in each shard
    cache: list[CachePart]
    layers: list[SplitLayer]


def split_model(source: str | os.PathLike[str], shards: int, quantize: str | None, revision: str | None) -> ModelSplit:
    architecture, held_as = _read_formats(source, quantize, revision)
    shapes = dict(architecture.param_shapes())
    graph, cached = _trace(architecture, {name: el.spec("float32", **axes) for name, axes in shapes.items()})
    axes = SplitAxes(graph, Sharding(shards, architecture.split_axes))
    weights = dict(zip(sorted(shapes), graph.inputs))

    def bytes_in_each_shard(values: list[tuple[Value, str]]) -> tuple[int, ...]:
        each = [_bytes(value, format_, axes.cut(value), shards) for value, format_ in values]
        return tuple(sum(sizes[shard] for sizes in each) for shard in range(shards))

    layers = []
    for layer in architecture.matrices():
        name = layer.weight
        weight = weights[architecture.aliases.get(name, name)]
        if (cut := axes.cut(weight)) and weight.names:
            axis = weight.names[cut.axis]
            layers.append(SplitLayer(role_of(layer), "column" if axis in layer.outputs else "row", axis, cut.sizes))
    cache = []
    for state, held in _by_layer(architecture, cached):
        sizes = bytes_in_each_shard([(value, value.dtype.name) for value in held])
        per_token = tuple(size // PAGE for size in sizes)
        cache.append(CachePart(per_token, state.window) if isinstance(state, PagedState) else CachePart(sizes, 1))
    matrix_formats = {held_as[name] for name, shape in shapes.items() if len(shape) > 1}
    return ModelSplit(
        dtype=" and ".join(sorted(matrix_formats)),
        context_length=architecture.context_length,
        weights=bytes_in_each_shard([(value, held_as[name]) for name, value in weights.items()]),
        cache=cache,
        layers=layers,
    )


def _read_formats(
    source: str | os.PathLike[str], quantize: str | None, revision: str | None
) -> tuple[Architecture, dict[str, str]]:
    """The architecture, and the dtype or block format in which loading would hold each parameter."""
    check_format(quantize)
    config, file = open_config(source, revision)
    architecture = read_architecture(config)
    key = "dtype" if "dtype" in config else "torch_dtype"
    config.allow_only(key, *WEIGHT_DTYPES)
    stored = file.map_weights() if file else {}
    formats = choose_formats(architecture, quantize, stored)
    if "quantization_config" in config:  # only experts in MXFP4 get this far
        formats |= {layer.weight: Quantised("mxfp4", False) for layer in architecture.matrices() if layer.experts}
    architecture = quantised_as(architecture, formats)
    usual = config.text(key, "float32")
    held_as = {name: stored[name].dtype.name if name in stored else usual for name, _ in architecture.param_shapes()}
    return architecture, held_as | {name: how.format for name, how in formats.items()}


def _by_layer(architecture: Architecture, held: Sequence[Value]) -> Iterator[tuple[DeclaredState, list[Value]]]:
    remaining = iter(held)
    for state in architecture.inventory.states if isinstance(architecture, Decoder) else ():
        yield state, list(islice(remaining, len(state.made(1, lambda type_: type_))))


def _bytes(value: Value, format_: str, cut: Cut | None, shards: int) -> list[int]:
    count = largest_size(value.shape)
    blocks = FORMATS.get(format_)
    whole = count * as_dtype(format_).itemsize if blocks is None else count // blocks.block * blocks.bytes
    return [whole] * shards if cut is None else [whole * size // sum(cut.sizes) for size in cut.sizes]


def _trace(architecture: Architecture, params: dict[str, Any]) -> tuple[Graph, Sequence[Value]]:
    """The model's program, with the weights as its first inputs, and those of its inputs that are a page or a slot."""
    if isinstance(architecture, Decoder):
        return trace_step(architecture, params)
    if isinstance(architecture, Encoder):
        return el.trace(architecture.hidden_states, params, el.spec("int32", batch=1, seq=1))._graph, ()
    assert isinstance(architecture, ImageArchitecture)
    pixels: Any = el.spec("float32", **one_image(architecture.family))
    return el.trace(architecture.hidden_states, params, pixels)._graph, ()
