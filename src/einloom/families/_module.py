"""What a family computes with: its weights, by their names in the checkpoint, and the operations that mix tokens."""

from __future__ import annotations

from einloom import Tensor
from einloom._errors import ArgumentError
from einloom._tensor.values.operands import shape_error
from einloom.families._axes import WeightAxes, listed_parts, one_part, stored_sizes, view_of
from einloom.families._layer import EXPERT, Layer
from einloom.families._rope import RotaryPositions
from einloom.families._services import AttentionOptions, TokenMixer, WeightSource


class Module:
    """The part of a model under one dotted name, such as `p / "model.layers" / 3`.

    A weight is declared by using it, and a layer's state likewise, so the same calls must be made every time.
    """

    def __init__(self, weights: WeightSource, mixer: TokenMixer, prefix: str = "") -> None:
        self._weights, self._mixer, self._prefix = weights, mixer, prefix

    def __truediv__(self, name: str | int) -> Module:
        return Module(self._weights, self._mixer, f"{self._prefix}{name}.")

    def weight(self, name: str, axes: WeightAxes) -> Tensor:
        """A small parameter, such as a norm's, in at least float32. It is never quantised."""
        sizes = stored_sizes(axes)
        return self._weights.weight(self._prefix + name, sizes, one_part(axes))[0]

    def fused_weight(self, name: str, axes: WeightAxes) -> list[Tensor]:
        """The same, in the parts that one of its axes lists."""
        sizes = stored_sizes(axes)
        return self._weights.weight(self._prefix + name, sizes, listed_parts(axes))

    def linear(
        self,
        name: str,
        x: Tensor,
        inputs: WeightAxes,
        outputs: WeightAxes,
        *,
        bias: bool = False,
        inputs_first: bool = False,
        exact: bool = False,
        tied_to: str | None = None,
    ) -> Tensor:
        """`x` times the matrix `name.weight`, with `outputs` in place of its `inputs`.

        An `exact` layer is never quantised or rounded. `tied_to` is the full name of the table that is its matrix.
        """
        sizes = stored_sizes(outputs), stored_sizes(inputs)
        layer = Layer(self._prefix + name, *sizes, bias, inputs_first, is_exact=exact, tied_to=tied_to)
        return self._weights.linear(layer, x, view_of(inputs), one_part(outputs))[0]

    def fused_linear(
        self,
        name: str,
        x: Tensor,
        inputs: WeightAxes,
        outputs: WeightAxes,
        *,
        bias: bool = False,
        inputs_first: bool = False,
    ) -> list[Tensor]:
        """Several layers that are stored as one, with a result for each part that `outputs` lists."""
        layer = Layer(self._prefix + name, stored_sizes(outputs), stored_sizes(inputs), bias, inputs_first)
        return self._weights.linear(layer, x, view_of(inputs), listed_parts(outputs))

    def embedding(self, name: str, ids: Tensor, rows: WeightAxes, outputs: WeightAxes) -> Tensor:
        """The rows `ids` of the table `name.weight`. Only a table whose rows are "vocab" is ever quantised."""
        sizes = stored_sizes(outputs), stored_sizes(rows)
        layer = Layer(self._prefix + name, *sizes, is_embedding=True, is_exact="vocab" not in rows)
        return self._weights.embedding(layer, ids, view_of(outputs))

    def experts(
        self,
        name: str,
        x: Tensor,
        chosen: Tensor,
        count: int,
        inputs: WeightAxes,
        outputs: WeightAxes,
        *,
        inputs_first: bool = False,
    ) -> Tensor:
        """`x` times the `chosen` among the `count` matrices in the stack `name`. The result has `chosen`'s axes."""
        layer = self._stack(name, count, inputs, outputs, inputs_first)
        return self._weights.experts(layer, x, chosen, view_of(inputs), one_part(outputs))[0]

    def fused_experts(
        self, name: str, x: Tensor, chosen: Tensor, count: int, inputs: WeightAxes, outputs: WeightAxes
    ) -> list[Tensor]:
        """The same, with a result for each part that `outputs` lists."""
        layer = self._stack(name, count, inputs, outputs, inputs_first=False)
        return self._weights.experts(layer, x, chosen, view_of(inputs), listed_parts(outputs))

    @property
    def positions(self) -> Tensor:
        """Each token's place in its own text, from 0."""
        return self._mixer.positions

    @property
    def token_types(self) -> Tensor | None:
        """For pairs of texts, the type that the tokenizer gave each token."""
        return self._mixer.token_types

    def rotate(self, x: Tensor, rope: RotaryPositions, *, interleaved: bool = False) -> Tensor:
        """Turn the first features along "dim" by the tokens' positions. `rope` is from `read_rope`."""
        if not isinstance(rope, RotaryPositions):
            raise ArgumentError(f"rotate takes what read_rope gives, not {rope!r:.80}")
        return self._mixer.rotate(x, rope, interleaved)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        score: None = None,
    ) -> Tensor:
        """Self-attention, in which `q` is [..., seq, kv_heads, group, dim], and `k` and `v` lack "group".

        Layers that are given the very same `k` and `v` share them in the cache. Only an encoder takes a `bias`, over
        "seq" and "key". The `score` of `nn.attention` is refused, since the engine's kernel cannot run one.
        """
        if score is not None:
            raise ArgumentError(
                "attend takes no score function, since the engine's paged attention cannot run one; "
                "it has window, softcap and sinks, and an encoder may pass a bias"
            )
        _require_axes("attend", {"q": q}, "seq", "kv_heads", "group", "dim")
        _require_axes("attend", {"k": k, "v": v}, "seq", "kv_heads", "dim")
        if window is not None and not (isinstance(window, int) and window > 0):
            raise ArgumentError(f"attend's window must be a positive integer or None, not {window!r:.80}")
        scale = q.sizes["dim"] ** -0.5 if scale is None else scale
        return self._mixer.attend(q, k, v, AttentionOptions(float(scale), window, softcap, sinks, bias))

    def short_conv(self, x: Tensor, weight: Tensor) -> Tensor:
        """As `nn.short_conv`. `weight` has "tap" and all of the features of `x`."""
        _require_axes("short_conv", {"weight": weight}, "tap", *(n for n in x.sizes if n not in ("batch", "seq")))
        return x * weight[{"tap": 0}] if weight.sizes["tap"] == 1 else self._mixer.short_conv(x, weight)

    def gated_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """As `nn.gated_delta_rule`, in which the heads of `q` and `k` are "key_heads", and the others add "group"."""
        _require_axes("gated_delta_rule", {"q": q, "k": k}, "seq", "key_heads", "dim")
        _require_axes("gated_delta_rule", {"v": v}, "seq", "key_heads", "group", "value_dim")
        _require_axes("gated_delta_rule", {"log_decay": log_decay, "beta": beta}, "seq", "key_heads", "group")
        return self._mixer.delta_rule(q, k, v, log_decay, beta)

    def _stack(self, name: str, count: int, inputs: WeightAxes, outputs: WeightAxes, inputs_first: bool) -> Layer:
        sizes, experts = (stored_sizes(outputs), stored_sizes(inputs)), stored_sizes({EXPERT: count})[EXPERT]
        return Layer(self._prefix + name, *sizes, inputs_first=inputs_first, experts=experts)


def _require_axes(operation: str, operands: dict[str, Tensor], *wanted: str) -> None:
    for name, operand in operands.items():
        if set(operand.names or ()) - {"batch"} != set(wanted):
            raise shape_error(f"{operation}: {name} must have the axes {list(wanted)}, not {list(operand.names or ())}")
