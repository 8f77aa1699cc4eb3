"""Gemma 4: each layer has an input of its own, the last ones reuse earlier keys, and experts may join the MLP."""

from __future__ import annotations

import math

import einloom as el
from einloom import Tensor, nn
from einloom.families import Module, Settings, read_rope
from einloom.models._families.gemma3 import GemmaLike
from einloom.models._families.parts import FULL, SLIDING, every, read_experts, read_grouped_heads, read_layer_types

_USUAL_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_KEY_MODULES = ("k_proj", "v_proj", "k_norm")


class Gemma4(GemmaLike):
    def __init__(self, config: Settings) -> None:
        config.allow_only("use_bidirectional_attention", "vision")
        super().__init__(config)
        self.windows = [config.size("sliding_window", 512) if kind == SLIDING else None for kind in self.layer_types]
        self.keys_are_values = config.flag("attention_k_eq_v", False)
        self.per_layer = config.count("hidden_size_per_layer_input", 256)
        self.per_layer_vocab = config.size("vocab_size_per_layer_input", 262_144) if self.per_layer else 0
        keys = "num_experts", "top_k_experts", "moe_intermediate_size"
        self.experts = read_experts(config, *keys) if config.flag("enable_moe_block", False) else None

        self.own_keys = self.layers - config.count("num_kv_shared_layers", 0)  # how many layers have them
        if self.own_keys < 1 or set(self.layer_types[: self.own_keys]) != set(self.layer_types):
            config.invalid("num_kv_shared_layers", "few enough to leave each kind of layer one with keys of its own")
        self.later_mlp = {"mlp": 2 * self.mlp["mlp"]} if config.flag("use_double_wide_mlp", False) else self.mlp
        later = range(self.own_keys, self.layers)
        self.unused = tuple(f"layers.{layer}.self_attn.{name}." for layer in later for name in _KEY_MODULES)

    def read_positions(self, config: Settings) -> None:
        usual = every(6, self.layers, FULL, otherwise=SLIDING)
        self.layer_types = [*read_layer_types(config, usual, FULL, SLIDING)[:-1], FULL]
        self.heads_of = {kind: read_grouped_heads(self._config_of(config, kind)) for kind in set(self.layer_types)}
        config.allow_only("rope_scaling")
        config = config if "rope_parameters" in config else config.with_values(rope_parameters=_USUAL_ROPE)
        self.rope_of = {kind: read_rope(config, heads.dim, layer_type=kind) for kind, heads in self.heads_of.items()}

    def _config_of(self, config: Settings, kind: str) -> Settings:
        """Layers without a window have other heads, which a config gives in either of two forms."""
        if "per_layer_config" not in config:
            fewer = config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config
            kv_heads = config.size("num_global_key_value_heads" if fewer else "num_key_value_heads")
            wider = config.with_values(head_dim=config.size("global_head_dim", 512), num_key_value_heads=kv_heads)
            return wider if kind == FULL else config
        listed = config.section("per_layer_config")
        by_number = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
        first, *others = (by_number.get(str(layer), {}) for layer, own in enumerate(self.layer_types) if own == kind)
        if set(first) - {"head_dim", "num_key_value_heads"} or any(other != first for other in others):
            config.unsupported("per_layer_config", "einloom implements other heads for all the layers of one kind")
        return config.with_values(**first)

    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        x = self.embed_tokens(p, ids)
        own_inputs = self.per_layer_inputs(p / "model", ids, x) if self.per_layer else None
        latest: dict[str, tuple[Tensor, Tensor]] = {}  # the keys and values of each kind of layer
        for layer in range(self.layers):
            block = p / "model.layers" / layer
            h = self.norm(block / "input_layernorm", x)
            attended = self.shared_attention(block / "self_attn", h, layer, latest)
            x = x + self.norm(block / "post_attention_layernorm", attended)
            x = x + self.norm(block / "post_feedforward_layernorm", self.feed_forward(block, x, layer))
            if own_inputs is not None:
                x = x + self.from_own_input(block, x, own_inputs[{"layer": layer}])
            x = x * el.stop_gradient(block.weight("layer_scalar", {"one": 1}))[{"one": 0}]
        return self.final_norm(p / "model", x)

    def per_layer_inputs(self, p: Module, ids: Tensor, x: Tensor) -> Tensor:
        axes = {"layers_dim": {"layer": self.layers, "per_layer": self.per_layer}}
        looked_up = p.embedding("embed_tokens_per_layer", ids, {"vocab": self.per_layer_vocab}, axes)
        projected = p.linear("per_layer_model_projection", x, self.embed, axes) * self.embed["embed"] ** -0.5
        normed = self.norm(p / "per_layer_projection_norm", projected, "per_layer")
        return (normed + looked_up * math.sqrt(self.per_layer)) * math.sqrt(0.5)

    def from_own_input(self, p: Module, x: Tensor, own: Tensor) -> Tensor:
        axes = {"per_layer": self.per_layer}
        gated = self.activation(p.linear("per_layer_input_gate", x, self.embed, axes)) * own
        return self.norm(p / "post_per_layer_input_norm", p.linear("per_layer_projection", gated, axes, self.embed))

    def shared_attention(self, p: Module, x: Tensor, layer: int, latest: dict[str, tuple[Tensor, Tensor]]) -> Tensor:
        kind = self.layer_types[layer]
        heads, rope = self.heads_of[kind], self.rope_of[kind]
        q = p.linear("q_proj", x, self.embed, heads.q, bias=self.qkv_bias)
        q = p.rotate(self.norm(p / "q_norm", q, "dim"), rope)
        if layer < self.own_keys:
            k = v = p.linear("k_proj", x, self.embed, heads.kv, bias=self.qkv_bias)
            if not (self.keys_are_values and kind == FULL):
                v = p.linear("v_proj", x, self.embed, heads.kv, bias=self.qkv_bias)
            latest[kind] = p.rotate(self.norm(p / "k_norm", k, "dim"), rope), self.unscaled_norm(v, "dim")
        attended = p.attend(q, *latest[kind], scale=1.0, window=self.windows[layer])
        return p.linear("o_proj", attended, heads.q, self.embed, bias=self.output_bias)

    def feed_forward(self, p: Module, x: Tensor, layer: int) -> Tensor:
        mlp = self.mlp if layer < self.own_keys else self.later_mlp
        dense = self.gated_mlp(p / "mlp", self.norm(p / "pre_feedforward_layernorm", x), mlp)
        if (experts := self.experts) is None:
            return dense
        seen = self.unscaled_norm(x, "embed") * p.weight("router.scale", self.embed) * self.embed["embed"] ** -0.5
        weights, chosen = experts.route(experts.scores(p, "router.proj", seen))
        weights = weights * el.take(p.weight("router.per_expert_scale", {"route": experts.count}), chosen, axis="route")
        h = self.norm(p / "pre_feedforward_layernorm_2", x)
        routed = experts.mixture(p / "experts", h, (weights, chosen), self.activation)
        dense = self.norm(p / "post_feedforward_layernorm_1", dense)
        return dense + self.norm(p / "post_feedforward_layernorm_2", routed)

    def unscaled_norm(self, x: Tensor, axis: str) -> Tensor:
        return nn.rms_norm(x, None, axis=axis, eps=self.norm_eps)
