"""Gemma 2, which is not built in. It has windows in every other layer, and caps its attention's scores and its logits.

einloom chat google/gemma-2-2b-it --family examples/gemma2_family.py
"""

import einloom as el
from einloom import nn
from einloom.families import DecoderFamily, read_rope, register


class Gemma2(DecoderFamily):
    root = "model."

    def __init__(self, config):
        config.allow_only("hidden_activation", "gelu_pytorch_tanh")
        config.allow_only("attention_bias", False)
        config.allow_only("use_bidirectional_attention", False)
        self.context_length = config.size("max_position_embeddings")
        self.eps = config.number("rms_norm_eps")
        self.scale = config.number("query_pre_attn_scalar") ** -0.5
        self.score_cap = config.number("attn_logit_softcapping")
        self.logit_cap = config.number("final_logit_softcapping")
        layers = range(config.layer_count("num_hidden_layers"))
        kinds = config.texts("layer_types") or ["full_attention" if n % 2 else "sliding_attention" for n in layers]
        self.windows = [None if kind == "full_attention" else config.size("sliding_window") for kind in kinds]

        self.vocab = {"vocab": config.size("vocab_size")}
        self.embed = {"embed": config.size("hidden_size")}
        self.mlp = {"mlp": config.size("intermediate_size")}
        heads, kv_heads, dim = map(config.size, ("num_attention_heads", "num_key_value_heads", "head_dim"))
        self.q = {"q_dim": {"kv_heads": kv_heads, "group": heads // kv_heads, "dim": dim}}
        self.kv = {"kv_dim": {"kv_heads": kv_heads, "dim": dim}}
        self.rope = read_rope(config, dim)

    def hidden_states(self, p, ids):
        x = p.embedding("model.embed_tokens", ids, self.vocab, self.embed) * self.embed["embed"] ** 0.5
        for layer, window in enumerate(self.windows):
            block = p / "model.layers" / layer
            attended = self.attention(block / "self_attn", self.norm(block / "input_layernorm", x), window)
            x = x + self.norm(block / "post_attention_layernorm", attended)
            fed = self.feed_forward(block / "mlp", self.norm(block / "pre_feedforward_layernorm", x))
            x = x + self.norm(block / "post_feedforward_layernorm", fed)
        return self.norm(p / "model.norm", x)

    def head(self, p, x):
        logits = p.linear("lm_head", x, self.embed, self.vocab, tied_to="model.embed_tokens")
        return self.logit_cap * el.tanh(logits / self.logit_cap)

    def attention(self, p, x, window):
        q = p.rotate(p.linear("q_proj", x, self.embed, self.q), self.rope)
        k, v = (p.linear(name, x, self.embed, self.kv) for name in ("k_proj", "v_proj"))
        attended = p.attend(q, p.rotate(k, self.rope), v, scale=self.scale, window=window, softcap=self.score_cap)
        return p.linear("o_proj", attended, self.q, self.embed)

    def feed_forward(self, p, x):
        gate, up = (p.linear(name, x, self.embed, self.mlp) for name in ("gate_proj", "up_proj"))
        return p.linear("down_proj", nn.gelu(gate, approximate=True) * up, self.mlp, self.embed)

    def norm(self, p, x):
        return nn.rms_norm(x, 1 + p.weight("weight", self.embed), axis="embed", eps=self.eps)


register("gemma2", Gemma2)
