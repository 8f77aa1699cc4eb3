"""The recurrences and their gradients against the functions of Transformers' Qwen3.5."""

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import einloom as el
from einloom import nn
from tests.support.compiled import assert_close
from tests.support.recurrences import PER_TOKEN, delta_operands

RNG = np.random.default_rng(0)
eagerly_and_compiled = pytest.mark.parametrize("prepare", [lambda f: f, el.jit], ids=["eagerly", "compiled"])


def _compare(prepare, ours, theirs, arrays, names):
    def with_gradients(seed, *operands):
        result, back = el.vjp(ours, *operands)
        return result, *back(seed)

    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = theirs(*leaves)
    seed = RNG.standard_normal(result.shape, np.float32)
    wanted = result, *torch.autograd.grad(result, leaves, torch.tensor(seed))
    operands = list(map(el.tensor, arrays, names))
    got = prepare(with_gradients)(el.tensor(seed, ours(*operands).names), *operands)
    for number, (own, peer) in enumerate(zip(got, wanted, strict=True)):
        assert_close(own, peer.detach().numpy(), 1e-5 * peer.abs().max().item(), f"result {number}")


@eagerly_and_compiled
@pytest.mark.parametrize(
    ("function", "strength"),
    [("torch_chunk_gated_delta_rule", 0.1), *[("torch_recurrent_gated_delta_rule", own) for own in (0.1, 30)]],
)
def test_the_gated_delta_rule(prepare, function, strength):
    def ours(q, *rest):
        return nn.gated_delta_rule(q * 24**-0.5, *rest)

    def theirs(q, k, v, log_decay, beta):
        by_value_heads = (x.flatten(2, 3) for x in (v, log_decay, beta))
        return getattr(qwen, function)(q, k, *by_value_heads)[0].unflatten(2, (2, 3))

    arrays = list(map(np.stack, zip(*[delta_operands(RNG, 150, 2, 3, 24, 40, strength) for _ in range(2)])))
    keys, per_token = ("batch", "seq", "key_heads", "dim"), ("batch", *PER_TOKEN)
    _compare(prepare, ours, theirs, arrays, [keys, keys, (*per_token, "value_dim"), per_token, per_token])


@eagerly_and_compiled
@pytest.mark.parametrize("tokens", [2, 50])
def test_the_short_convolution(prepare, tokens):
    arrays = RNG.standard_normal((2, 19, tokens), np.float32), RNG.standard_normal((19, 4), np.float32)
    _compare(prepare, nn.short_conv, qwen.causal_conv1d_fn, arrays, [("batch", "channels", "seq"), ("channels", "tap")])
