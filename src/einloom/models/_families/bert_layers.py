"""The layers of BERT, which ViT and several encoders of text share under the same names."""

from __future__ import annotations

from einloom import Tensor
from einloom.families import Module, Settings
from einloom.models._families.parts import Activation, layer_norm, read_activation, read_equal_heads


class BertLayers:
    def __init__(self, config: Settings, qkv_bias: bool = True) -> None:
        for option in ("is_decoder", "is_causal", "add_cross_attention"):
            config.allow_only(option, False)
        self.heads = read_equal_heads(config, "hidden_size", "num_attention_heads")
        self.embed = {"embed": config.size("hidden_size")}
        self.mlp = {"mlp": config.size("intermediate_size")}
        self.count = config.layer_count("num_hidden_layers")
        self.norm_eps = config.number("layer_norm_eps", 1e-12)
        self.activation = read_activation(config, "hidden_act", "gelu")
        self.qkv_bias = qkv_bias

    def attention(self, p: Module, x: Tensor, projections: str) -> Tensor:
        outputs = {"query": self.heads.q, "key": self.heads.kv, "value": self.heads.kv}
        q, k, v = ((p / projections).linear(n, x, self.embed, axes, bias=self.qkv_bias) for n, axes in outputs.items())
        return p.linear("output.dense", p.attend(q, k, v), self.heads.q, self.embed, bias=True)

    def feed_forward(self, p: Module, x: Tensor) -> Tensor:
        hidden = self.activation(p.linear("intermediate.dense", x, self.embed, self.mlp, bias=True))
        return p.linear("output.dense", hidden, self.mlp, self.embed, bias=True)

    def norm(self, p: Module, x: Tensor) -> Tensor:
        return layer_norm(p, x, self.norm_eps)


def two_layer_head(p: Module, x: Tensor, names: tuple[str, str], activation: Activation, labels: int) -> Tensor:
    embed, pooled = {"embed": x.sizes["embed"]}, {"pooled": x.sizes["embed"]}
    hidden = activation(p.linear(names[0], x, embed, pooled, bias=True, exact=True))
    return p.linear(names[1], hidden, pooled, {"label": labels}, bias=True, exact=True)
