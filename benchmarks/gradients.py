"""The loss and all gradients of SmolLM2-135M in float32, against a plain Llama under `jax.jit`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import einloom as el
from benchmarks import workloads
from benchmarks.harness import MODEL, Comparison, interleave, rate, seconds
from benchmarks.training import LENGTH, ROWS, batch_of_ids


def _loss(config, params: dict[str, jax.Array], ids: jax.Array) -> jax.Array:
    dim = config.hidden_size // config.num_attention_heads
    angles = jnp.arange(LENGTH)[:, None, None] * config.rope_theta ** (-jnp.arange(0, dim, 2) / dim)

    def norm(x, name):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * params[f"{name}.weight"]

    def linear(x, name):
        return x @ params[f"{name}.weight"].T

    def rotated(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate(
            [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1
        )

    x = params["model.embed_tokens.weight"][ids]
    for layer in (f"model.layers.{number}" for number in range(config.num_hidden_layers)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{name}_proj").reshape(ROWS, LENGTH, -1, dim) for name in "qkv")
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + linear(attended.reshape(x.shape), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        hidden = jax.nn.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(hidden, f"{layer}.mlp.down_proj")
    logits = linear(norm(x[:, :-1], "model.norm"), "model.embed_tokens")
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], -1).mean()


def compare() -> Iterator[Comparison]:
    model, ids = el.models.load(MODEL), batch_of_ids()
    params = {name: weight.astype("float32") for name, weight in model.params.items()}
    placed = {name: jnp.array(weight.numpy()) for name, weight in params.items()}
    ours = partial(el.jit(el.value_and_grad(model.loss)), params, ids)
    theirs = partial(jax.jit(jax.value_and_grad(partial(_loss, model.config))), placed, ids)
    for a, b in zip(el.tree.flatten(ours())[0], jax.tree.leaves(theirs()), strict=True):
        assert np.linalg.norm(a.numpy() - b) <= 1e-3 * np.linalg.norm(b), "the two disagree on a gradient"
    timings = interleave(lambda: seconds(ours), lambda: seconds(lambda: jax.block_until_ready(theirs())), rounds=7)
    limit = workloads.training(model, "float32", ROWS, LENGTH, full=True)
    yield Comparison("loss and all gradients", "JAX", *timings, rate(ROWS * LENGTH, "tok/s"), 1.3, limit)
