"""A whole family in one file: Llama, written as you would write an architecture of your own.

    python examples/llama_family.py
    einloom serve HuggingFaceTB/SmolLM2-135M-Instruct --family examples/llama_family.py --quantize q8_0

It takes the place of the built-in Llama, so that there are real weights to try it on.
"""

import einloom as el
from einloom import nn
from einloom.families import DecoderFamily, read_rope, register


class MyLlama(DecoderFamily):
    root = "model."

    def __init__(self, config):
        config.allow_only("hidden_act", "silu")
        config.allow_only("attention_bias", False)
        config.allow_only("mlp_bias", False)
        self.context_length = config.size("max_position_embeddings")
        self.layers = config.layer_count("num_hidden_layers")
        self.tied = config.flag("tie_word_embeddings", False)
        self.eps = config.number("rms_norm_eps", 1e-6)

        self.vocab = {"vocab": config.size("vocab_size")}
        self.embed = {"embed": config.size("hidden_size")}
        self.mlp = {"mlp": config.size("intermediate_size")}
        heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        dim = config.size("head_dim", config.size("hidden_size") // heads)
        self.q = {"q_dim": {"kv_heads": kv_heads, "group": heads // kv_heads, "dim": dim}}
        self.kv = {"kv_dim": {"kv_heads": kv_heads, "dim": dim}}
        self.rope = read_rope(config, dim)

    def hidden_states(self, p, ids):
        x = p.embedding("model.embed_tokens", ids, self.vocab, self.embed)
        for layer in range(self.layers):
            block = p / "model.layers" / layer
            x = x + self.attention(block / "self_attn", self.norm(block / "input_layernorm", x))
            x = x + self.feed_forward(block / "mlp", self.norm(block / "post_attention_layernorm", x))
        return self.norm(p / "model.norm", x)

    def head(self, p, x):
        return p.linear("lm_head", x, self.embed, self.vocab, tied_to="model.embed_tokens" if self.tied else None)

    def attention(self, p, x):
        q = p.rotate(p.linear("q_proj", x, self.embed, self.q), self.rope)
        k = p.rotate(p.linear("k_proj", x, self.embed, self.kv), self.rope)
        v = p.linear("v_proj", x, self.embed, self.kv)
        return p.linear("o_proj", p.attend(q, k, v), self.q, self.embed)

    def feed_forward(self, p, x):
        gate = nn.silu(p.linear("gate_proj", x, self.embed, self.mlp))
        return p.linear("down_proj", gate * p.linear("up_proj", x, self.embed, self.mlp), self.mlp, self.embed)

    def norm(self, p, x):
        return nn.rms_norm(x, p.weight("weight", self.embed), axis="embed", eps=self.eps)


register("llama", MyLlama)

if __name__ == "__main__":
    model = el.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
    print(model)
    print(model.generate([{"role": "user", "content": "What is the capital of France?"}], max_tokens=20).text)
