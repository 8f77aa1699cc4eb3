"""Linear layers in shards: the partition pass on `x @ weight.T + bias`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import einloom as el
from einloom import Tensor
from einloom._distributed.job import processes_for
from einloom._ir.sharding import Sharding, split
from einloom._tensor.tensor import as_tensor
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import shape_error, show
from einloom._transforms.jit import Jitted

Mode = Literal["column", "row"]
_AXES = "parallel.out", "parallel.in"  # that no caller's tensor has


def column_parallel(weight: Operand, bias: Operand = None, shards: int = 1, remainder: str = "spread") -> ShardedLayer:
    """Splits the rows of `weight`, which is `[out, in]`, and the bias. The shards' outputs are gathered."""
    return ShardedLayer("column", weight, bias, shards, remainder)


def row_parallel(weight: Operand, bias: Operand = None, shards: int = 1, remainder: str = "spread") -> ShardedLayer:
    """Splits the columns of `weight`, which is `[out, in]`. The shards' outputs are summed; the first has the bias."""
    return ShardedLayer("row", weight, bias, shards, remainder)


class ShardedLayer:
    """Takes `[..., in]`. A named input is matched by the weight's names, or else by its last axis."""

    def __init__(self, mode: Mode, weight: Operand, bias: Operand, shards: int, remainder: str) -> None:
        matrix, offsets = as_tensor(weight), None if bias is None else as_tensor(bias)
        if matrix.ndim != 2 or (offsets is not None and offsets.shape != matrix.shape[:1]):
            found = show(matrix._value) + ("" if offsets is None else f" and {show(offsets._value)}")
            raise shape_error(f"{mode}_parallel needs a weight [out, in] and a bias [out] or None, but got {found}")
        self.mode = mode
        self.out_features, self.in_features = matrix.shape
        axis = 1 if mode == "row" else 0
        spans = split(matrix.shape[axis], shards, remainder)
        processes_for(len(spans))
        self._names = matrix.names
        self._weight, self._bias = matrix.named(*_AXES), None if offsets is None else offsets.named(_AXES[0])
        sharding = Sharding(len(spans), {_AXES[axis]: 1}, remainder, gathers_results=True)
        self._all_shards = Jitted(_linear, static=(3,), sharding=sharding)
        self.shards = tuple(Shard(self, index, span) for index, span in enumerate(spans))

    def __call__(self, x: Operand) -> Tensor:
        """All shards at once, and then their collective."""
        result: Tensor = self._all_shards(self._input(x), self._weight, self._bias, self._names)
        return result

    def __repr__(self) -> str:
        return f"<{self.mode}-parallel layer [{self.out_features}, {self.in_features}] in {len(self.shards)} shards>"

    def _input(self, x: Operand) -> Tensor:
        tensor = as_tensor(x)
        if tensor.names and self._names and self._names[1] in tensor.names:
            tensor = tensor.transpose(*[name for name in tensor.names if name != self._names[1]], self._names[1])
        if tensor.shape[-1:] != (self.in_features,):
            raise shape_error(f"{self} needs an input [..., {self.in_features}], but got {show(tensor._value)}")
        return tensor


@dataclass(frozen=True)
class Shard:
    _layer: ShardedLayer = field(repr=False)
    index: int
    span: range  # of the outputs in a column-parallel layer, and of the inputs in a row-parallel one

    @property
    def out_features(self) -> int:
        return len(self.span) if self._layer.mode == "column" else self._layer.out_features

    @property
    def nbytes(self) -> int:
        parts = _parts(self._layer.mode, self.index, self.span, self._layer._weight, self._layer._bias)
        return sum(part.size * part.dtype.itemsize for part in parts if part is not None)

    def __call__(self, x: Operand) -> Tensor:
        """This shard's part of the output, from the whole input."""
        layer = self._layer
        place = layer.mode, self.index, self.span, layer._names
        result: Tensor = _one_shard(layer._input(x), layer._weight, layer._bias, place)
        return result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, ...] | None) -> Tensor:
    y = x.unnamed() @ weight.unnamed().T
    y = y if bias is None else y + bias.unnamed()
    return y if x.names is None else y.named(*x.names[:-1], names[0] if names else x.names[-1])


def _parts(mode: Mode, index: int, span: range, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    window = slice(span.start, span.stop)
    if mode == "row":
        return weight[:, window], None if index else bias
    return weight[window], None if bias is None else bias[window]


def _shard_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, place: tuple[Mode, int, range, tuple[str, ...] | None]
) -> Tensor:
    mode, index, span, names = place
    own = x[..., span.start : span.stop] if mode == "row" else x
    return _linear(own, *_parts(mode, index, span, weight, bias), names)


_one_shard = el.jit(_shard_linear, static_argnums=3)
