"""Llama, which SmolLM and TinyLlama belong to, and from which most later families differ in a step or two."""

from __future__ import annotations

from einloom import Tensor, nn
from einloom.families import DecoderFamily, Module, Settings, read_rope
from einloom.models._families.parts import Activation, read_grouped_heads


class LlamaLike(DecoderFamily):
    """Absent options take Transformers' defaults for Llama, unless a relative has given the config its own."""

    root = "model."
    leftovers = (".rotary_emb.inv_freq",)

    qkv_bias = output_bias = mlp_bias = False
    scale: float | None = None  # of attention's scores

    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(max_position_embeddings=2048)
        self.vocab = {"vocab": config.size("vocab_size")}
        self.embed = {"embed": config.size("hidden_size")}
        self.mlp = {"mlp": config.size("intermediate_size")}
        self.layers = config.layer_count("num_hidden_layers")
        self.context_length = config.size("max_position_embeddings", 2048)
        self.tied_head = config.flag("tie_word_embeddings", False)
        self.norm_eps = config.number("rms_norm_eps", 1e-6)
        self.activation = self.read_activation(config)
        self.heads = read_grouped_heads(config)
        self.windows: list[int | None] = [None] * self.layers
        self.read_positions(config)

    def read_activation(self, config: Settings) -> Activation:
        config.allow_only("hidden_act", "silu", "swish")
        return nn.silu

    def read_positions(self, config: Settings) -> None:
        for section in ("rope_scaling", "rope_parameters"):
            config.section(section).allow_only("mrope_section")
        self.rope = read_rope(config, self.heads.dim)

    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        x = self.embed_tokens(p, ids)
        for layer in range(self.layers):
            x = self.block(p / "model.layers" / layer, x, layer)
        return self.final_norm(p / "model", x)

    def head(self, p: Module, x: Tensor) -> Tensor:
        return p.linear("lm_head", x, self.embed, self.vocab, tied_to="model.embed_tokens" if self.tied_head else None)

    def embed_tokens(self, p: Module, ids: Tensor) -> Tensor:
        return p.embedding("model.embed_tokens", ids, self.vocab, self.embed)

    def block(self, p: Module, x: Tensor, layer: int) -> Tensor:
        x = x + self.attention(p / "self_attn", self.norm(p / "input_layernorm", x), layer)
        return x + self.feed_forward(p / "mlp", self.norm(p / "post_attention_layernorm", x), layer)

    def attention(self, p: Module, x: Tensor, layer: int) -> Tensor:
        q, k, v = self.project(p, x)
        q, k = self.rotate(p, q, layer), self.rotate(p, k, layer)
        attended = p.attend(q, k, v, scale=self.scale, window=self.windows[layer], sinks=self.sinks(p))
        return p.linear("o_proj", attended, self.heads.q, self.embed, bias=self.output_bias)

    def project(self, p: Module, x: Tensor) -> list[Tensor]:
        outputs = {"q_proj": self.heads.q, "k_proj": self.heads.kv, "v_proj": self.heads.kv}
        return [p.linear(name, x, self.embed, axes, bias=self.qkv_bias) for name, axes in outputs.items()]

    def rotate(self, p: Module, x: Tensor, layer: int) -> Tensor:
        return p.rotate(x, self.rope)

    def sinks(self, p: Module) -> Tensor | None:
        return None

    def feed_forward(self, p: Module, x: Tensor, layer: int) -> Tensor:
        return self.gated_mlp(p, x, self.mlp)

    def gated_mlp(self, p: Module, x: Tensor, mlp: dict[str, int]) -> Tensor:
        gate = self.activation(p.linear("gate_proj", x, self.embed, mlp, bias=self.mlp_bias))
        up = p.linear("up_proj", x, self.embed, mlp, bias=self.mlp_bias)
        return p.linear("down_proj", gate * up, mlp, self.embed, bias=self.mlp_bias)

    def norm(self, p: Module, x: Tensor, axis: str = "embed") -> Tensor:
        return nn.rms_norm(x, self.norm_weight(p, {axis: x.sizes[axis]}), axis=axis, eps=self.norm_eps)

    def norm_weight(self, p: Module, axes: dict[str, int]) -> Tensor:
        return p.weight("weight", axes)

    def final_norm(self, p: Module, x: Tensor) -> Tensor:
        return self.norm(p / "norm", x)


class Llama(LlamaLike):
    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        if config.size("sliding_window", self.context_length) < self.context_length:
            config.unsupported("sliding_window", 'a Llama attends to its whole context; a "mistral" has a window')
