"""Which layers are split which way, and what that leaves each shard to hold."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from einloom._errors import ShardingError
from einloom._ir.sharding import shard_count
from einloom._storage.dtypes import as_dtype

_MODES = ("column", "row")
_BLOCK = {
    **dict.fromkeys(["attn_q", "attn_k", "attn_v"], "column"),
    "attn_output": "row",
    **dict.fromkeys(["ffn_gate", "ffn_up"], "column"),
    "ffn_down": "row",
}


@dataclass(frozen=True)
class Entry:
    name: str
    mode: str  # "column" splits a layer's outputs, and "row" its inputs
    shards: int


class Plan(Mapping[str, Entry]):
    """An ordered map from a layer's name to how it is split."""

    def __init__(self, shards: int) -> None:
        self.shards = shard_count(shards)
        self._entries: dict[str, Entry] = {}

    @staticmethod
    def transformer(shards: int, layers: int) -> Plan:
        """The standard plan, with two all-reduces in each block."""
        plan = Plan(shards)
        for block in range(_size("layers", layers)):
            for name, mode in _BLOCK.items():
                plan.add(f"blk.{block}.{name}", mode)
        return plan

    @staticmethod
    def for_model(
        source: str | os.PathLike[str], shards: int, quantize: str | None = None, *, revision: str | None = None
    ) -> ModelPlan:
        """The plan that `el.models.load(source, quantize, shards=shards)` runs, from the config alone."""
        return ModelPlan(source, shards, quantize, revision)

    def add(self, name: str, mode: str) -> Plan:
        """Add a layer or change its mode, and return the plan."""
        if not isinstance(name, str) or mode not in _MODES:
            raise ShardingError(f'add needs a name and the mode "column" or "row", not {name!r} and {mode!r}')
        self._entries[name] = Entry(name, mode, self.shards)
        return self

    def weight_bytes(self, hidden: int, intermediate: int, dtype: Any = "float32") -> int:
        """Roughly, for each shard: a layer with "ffn" in its name counts as hidden × intermediate, others as square."""
        hidden, intermediate = _size("hidden", hidden), _size("intermediate", intermediate)
        elements = sum(hidden * (intermediate if "ffn" in name else hidden) for name in self)
        return elements * as_dtype(dtype).itemsize // self.shards

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<plan of {len(self)} layers in {self.shards} shards>"


class ModelPlan(Plan):
    """Also has, with an entry for each shard, the bytes of its `weights` and of its `kv_cache_per_token`.

    That is of the layers which attend to the whole context. `parts` gives each layer's split axis and the shards'
    extents along it.
    """

    def __init__(self, source: str | os.PathLike[str], shards: int, quantize: str | None, revision: str | None) -> None:
        from einloom.parallel._model_plan import split_model  # it loads every family, which other plans do without

        super().__init__(shards)
        found = split_model(source, self.shards, quantize, revision)
        self.dtype, self.context_length = found.dtype, found.context_length
        self.weights, self._cache = found.weights, found.cache
        growing = [part.sizes for part in found.cache if part.most_tokens is None]
        self.kv_cache_per_token = tuple(sum(sizes[shard] for sizes in growing) for shard in range(self.shards))
        self.parts = {layer.role: (layer.axis, layer.sizes) for layer in found.layers}
        for layer in found.layers:
            self.add(layer.role, layer.mode)

    def cache_bytes(self, tokens: int) -> tuple[int, ...]:
        """What each shard keeps for one sequence of that length, with its windows and its recurrent states."""
        counted = [(part.sizes, min(_size("tokens", tokens), part.most_tokens or tokens)) for part in self._cache]
        return tuple(sum(sizes[shard] * count for sizes, count in counted) for shard in range(self.shards))


def _size(name: str, value: object) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or value < 0:
        raise ShardingError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return int(value)
