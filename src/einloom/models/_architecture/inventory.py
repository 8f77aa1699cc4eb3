"""What a family consists of, found by running its code on tensors that have only a shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from einloom import Tensor
from einloom._engine.layer_state import DeclaredState, PagedState, RecurrentState
from einloom._errors import ArgumentError, ShapeError
from einloom._ir.builder import Builder, eagerly
from einloom._ir.extents import Extent, symbol
from einloom._ir.types import TensorType
from einloom._storage.dtypes import as_dtype
from einloom._tensor.values.operands import shape_error
from einloom.families._axes import WeightParts, WeightView
from einloom.families._layer import Layer, ParamShape
from einloom.families._module import Module
from einloom.families._rope import RotaryPositions
from einloom.families._services import AttentionOptions
from einloom.models._architecture.mixers import SharedKeys
from einloom.models._architecture.token_mixing import require_tokens_apart

HEAD_AXES = ("kv_heads", "key_heads")
_ANY_LENGTH = symbol("seq", 1024)

# Makes a tensor of a dtype and named extents.
MakeSample = Callable[[str, Mapping[str, int]], Tensor]


@dataclass(eq=False)
class Inventory:
    parts: dict[str, Layer | dict[str, int]] = field(default_factory=dict)  # layers and small weights, as they run
    states: list[DeclaredState] = field(default_factory=list)
    head_steps: dict[str, int] = field(default_factory=dict)  # for an axis that merges heads, the extent of one
    width: int = 0  # of the hidden states

    @property
    def layers(self) -> list[Layer]:
        return [part for part in self.parts.values() if isinstance(part, Layer)]

    def shapes(self) -> Iterator[ParamShape]:
        for name, part in self.parts.items():
            if isinstance(part, Layer):
                yield from (shape for shape in part.shapes() if not (part.tied_to and shape[0] == part.weight))
            else:
                yield name, part

    def with_layers(self, changed: list[Layer]) -> Inventory:
        return replace(self, parts=self.parts | {layer.weight: layer for layer in changed})


def take_inventory(
    run: Callable[[Module, MakeSample], Tensor], is_cached: bool = False, checks_mixing: bool = False
) -> Inventory:
    """`run` makes its inputs, calls all of the family's code, and gives the hidden states."""
    with eagerly(), Builder() as builder:
        recorder = _Recorder(builder, is_cached, _ANY_LENGTH if checks_mixing else None)
        states = run(Module(recorder, recorder), recorder.placeholder)
        if checks_mixing:
            require_tokens_apart(list(builder.operations))
    recorder.found.width = states.sizes["embed"]
    return recorder.found


def require_axes(what: str, result: object, *wanted: str) -> Tensor:
    if not (isinstance(result, Tensor) and set(result.names or ()) == set(wanted)):
        found = list(result.names or ()) if isinstance(result, Tensor) else type(result).__name__
        raise ShapeError(f"{what} must give a tensor with the axes {list(wanted)}, not {found}")
    return result


def _matrix_axes(layer: Layer) -> list[tuple[str, int]]:
    _, axes = next(layer.shapes())
    return list(axes.items())


class _Recorder:
    """Notes each call, and answers it with a result of the right shape. Tracing the real work would take far longer."""

    def __init__(self, builder: Builder, is_cached: bool, tokens: Extent | None) -> None:
        """`tokens` takes the place of every extent of "seq"."""
        self.found, self._builder, self._is_cached, self._tokens = Inventory(), builder, is_cached, tokens
        self._shared: SharedKeys[None] = SharedKeys()

    def placeholder(self, dtype: str, sizes: Mapping[str, int]) -> Tensor:
        shape = (self._tokens if name == "seq" and self._tokens is not None else size for name, size in sizes.items())
        return Tensor(self._builder.add_inputs([TensorType(as_dtype(dtype), tuple(shape), tuple(sizes))])[0])

    def weight(self, name: str, sizes: dict[str, int], parts: WeightParts) -> list[Tensor]:
        self._note(name, sizes, *parts.views)
        return parts(self.placeholder("float32", sizes))

    def linear(self, layer: Layer, x: Tensor, inputs: WeightView, outputs: WeightParts) -> list[Tensor]:
        self._note_product(layer, x, inputs, outputs)
        if layer.tied_to is not None:
            self._check_tie(layer)
        rows = {name: extent for name, extent in x.sizes.items() if name not in inputs.sizes}
        return [self.placeholder("float32", {**rows, **view.sizes}) for view in outputs.views]

    def embedding(self, layer: Layer, ids: Tensor, outputs: WeightView) -> Tensor:
        self._note(layer.weight, layer, outputs)
        return self.placeholder("float32", {**ids.sizes, **outputs.sizes})

    def experts(
        self, layer: Layer, x: Tensor, chosen: Tensor, inputs: WeightView, outputs: WeightParts
    ) -> list[Tensor]:
        self._note_product(layer, x, inputs, outputs)
        return [self.placeholder("float32", {**chosen.sizes, **view.sizes}) for view in outputs.views]

    @property
    def positions(self) -> Tensor:
        return self.placeholder("int32", {"seq": 1})

    @property
    def token_types(self) -> Tensor | None:
        return None

    def rotate(self, x: Tensor, rope: RotaryPositions, interleaved: bool) -> Tensor:
        return self.placeholder("float32", x.sizes)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if self._is_cached and options.bias is not None:
            raise ArgumentError("attend takes a bias only in an encoder, since the cache's attention has none")
        if dict(k.sizes) != dict(v.sizes):
            raise shape_error(f"attend: k and v must have one shape, not {dict(k.sizes)} and {dict(v.sizes)}")
        state = PagedState(k.sizes["kv_heads"], k.sizes["dim"], "float32", options.window)
        self._shared.once(k, v, options.window, lambda: self.found.states.append(state))
        return self.placeholder("float32", q.sizes)

    def short_conv(self, x: Tensor, weight: Tensor) -> Tensor:
        features = [(name, extent) for name, extent in x.sizes.items() if name in weight.sizes]
        self.found.states.append(RecurrentState((("past", weight.sizes["tap"] - 1), *features)))
        return self.placeholder("float32", x.sizes)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        sizes = {**k.sizes, **v.sizes}
        axes = tuple((name, sizes[name]) for name in ("key_heads", "group", "dim", "value_dim"))
        self.found.states.append(RecurrentState(axes))
        return self.placeholder("float32", v.sizes)

    def _note_product(self, layer: Layer, x: Tensor, inputs: WeightView, outputs: WeightParts) -> None:
        if any(x.sizes.get(name) != extent for name, extent in inputs.sizes.items()):
            raise shape_error(f"{layer.name} takes the axes {dict(inputs.sizes)}, but its input is {dict(x.sizes)}")
        made = [*layer.outputs, *(name for view in outputs.views for name in view.sizes)]
        if both := [name for name in made if name in layer.inputs or name in x.sizes]:
            raise shape_error(f'{layer.name} has "{both[0]}" among both its inputs and its outputs; rename one')
        self._note(layer.weight, layer, inputs, *outputs.views)

    def _check_tie(self, layer: Layer) -> None:
        table = self.found.parts.get(f"{layer.tied_to}.weight")
        if not (isinstance(table, Layer) and _matrix_axes(table) == _matrix_axes(layer)):
            raise shape_error(f"{layer.name} is tied to {layer.tied_to}, which is no earlier matrix with the same axes")

    def _note(self, name: str, part: Layer | dict[str, int], *views: WeightView) -> None:
        if self.found.parts.setdefault(name, part) != part:
            raise shape_error(f"the weight {name!r} is used in two ways: {self.found.parts[name]} and {part}")
        steps = self.found.head_steps
        for axis, merged in (item for view in views for item in view.merged.items()):
            outermost, *others = merged
            if outermost in HEAD_AXES:
                steps[axis] = math.lcm(steps.get(axis, 1), math.prod(merged[other] for other in others))
