"""A real model's plan, read off the partition pass's own analysis of its decoding step."""

from __future__ import annotations

import os

import einloom as el
from einloom._checkpoints.checkpoint import open_config
from einloom._generation.kv_cache import LayerCache
from einloom._ir.extents import largest_size
from einloom._ir.graph import Value
from einloom._ir.sharding import Cut, Sharding
from einloom._partition.axes import SplitAxes
from einloom.models._load import read_decoder
from einloom.models._params import WEIGHT_DTYPES
from einloom.parallel._plan import Plan


class ModelPlan(Plan):
    """Also has, with an entry for each shard, the bytes of its `weights` and of its `kv_cache_per_token`.

    `parts` gives each layer's split axis and the shards' extents along it.
    """

    def __init__(self, source: str | os.PathLike[str], shards: int) -> None:
        super().__init__(shards)
        config = open_config(source)
        decoder, key = read_decoder(config), "dtype" if "dtype" in config else "torch_dtype"
        config.allow_only(key, *WEIGHT_DTYPES)
        self.dtype, self.context_length = config.text(key, "float32"), decoder.context_length

        params = {name: el.spec(self.dtype, **axes) for name, axes in decoder.param_shapes()}
        entries = el.spec("float32", batch=1, kv_heads=decoder.kv_heads, key=1, dim=decoder.dim)
        cache = [LayerCache(entries, entries)] * decoder.layers  # type: ignore[arg-type]
        ids, start = el.spec("int32", batch=1, seq=1), el.spec("int32", batch=1)
        graph = el.trace(lambda p, c, i, s: decoder.next_logits(p, i, c, s), params, cache, ids, start)._graph
        axes = SplitAxes(graph, Sharding(self.shards, decoder.split_axes))
        weights, cached = dict(zip(sorted(params), graph.inputs)), graph.inputs[len(params) : -2]

        def held(values: list[Value]) -> tuple[int, ...]:
            return tuple(map(sum, zip(*[self._bytes(value, axes.cut(value)) for value in values])))

        self.weights, self.kv_cache_per_token = held([*weights.values()]), held([*cached])
        self.parts: dict[str, tuple[str, tuple[int, ...]]] = {}
        for layer in decoder.adaptable_layers():
            name = f"{layer.name}.weight"
            weight = weights[decoder.aliases.get(name, name)]
            if (cut := axes.cut(weight)) and weight.names:
                self.add(layer.role, "column" if weight.names[cut.axis] in layer.outputs else "row")
                self.parts[layer.role] = weight.names[cut.axis], cut.sizes

    def _bytes(self, value: Value, cut: Cut | None) -> list[int]:
        whole = largest_size(value.shape) * value.dtype.itemsize
        return [whole] * self.shards if cut is None else [whole * size // sum(cut.sizes) for size in cut.sizes]
