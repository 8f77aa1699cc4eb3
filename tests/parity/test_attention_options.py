"""Attention's windows, caps and sinks against their definitions in PyTorch, and against gpt-oss's own function."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

import einloom as el
from einloom import nn

KEYS, SCALE = 170, 0.6
SEGMENTS = np.repeat([0, 1, 2], [70, 3, 97])
PADDING = np.arange(KEYS) < np.array([KEYS, 150])[:, None, None, None]
BIAS = np.random.default_rng(1).standard_normal((6, KEYS, KEYS))


def defined(q, k, v, sinks, causal=False, window=KEYS, softcap=None, mask=None, segments=None, kv_length=KEYS):
    keys, own = torch.arange(KEYS), torch.arange(kv_length - q.shape[2], kv_length)[:, None]
    seen = ((own - keys).abs() < window) & (keys <= own if causal else keys < kv_length)
    if segments is not None:
        seen &= torch.tensor(segments)[own] == torch.tensor(segments)
    scores = q @ k.repeat_interleave(3, 1).mT * SCALE
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None and mask.dtype == bool:
        seen = seen & torch.tensor(mask)
    elif mask is not None:
        scores = scores + torch.tensor(mask)
    logits = torch.cat([scores.masked_fill(~seen, -torch.inf), sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return logits.softmax(-1)[..., :-1] @ v.repeat_interleave(3, 1)


def compare(theirs, queries, transform, **options):
    rng = np.random.default_rng(0)
    shapes = (2, 6, queries, 8), (2, 2, KEYS, 8), (2, 2, KEYS, 5), (6,), (2, 6, queries, 5)
    *arrays, seed = (rng.standard_normal(shape) for shape in shapes)

    def ours(*given):
        output, back = el.vjp(lambda q, k, v, sinks: nn.attention(q, k, v, scale=SCALE, sinks=sinks, **options), *given)
        return output, *back(seed)

    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    output = theirs(*tensors)
    wanted = output.detach(), *torch.autograd.grad(output, tensors, torch.tensor(seed))
    for got, reference in zip(transform(ours)(*arrays), wanted, strict=True):
        assert_allclose(got, reference, atol=1e-10)


CASES = {
    "a causal window": (KEYS, {"causal": True, "window": 33}),
    "a window over a cache": (2, {"causal": True, "window": 20, "kv_length": 160}),
    "a window on both sides, over a cache": (40, {"window": 7, "kv_length": 99}),
    "a window in packed texts": (KEYS, {"window": 65, "segments": SEGMENTS}),
    "a window with padding": (KEYS, {"window": 9, "mask": PADDING}),
    "a window wider than the text": (KEYS, {"window": 2**40}),
    "a cap under a bias": (KEYS, {"causal": True, "softcap": 1.5, "mask": BIAS}),
    "a bias in packed texts": (KEYS, {"mask": BIAS, "segments": SEGMENTS}),
}


@pytest.mark.parametrize("transform", [lambda f: f, el.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize(("queries", "options"), CASES.values(), ids=CASES)
def test_values_and_gradients(queries, options, transform):
    compare(lambda *given: defined(*given, **options), queries, transform, **options)


def test_sinks_in_a_window_as_gpt_oss_has_them():
    distance = torch.arange(KEYS)[:, None] - torch.arange(KEYS)
    mask = torch.where((distance >= 0) & (distance < 128), 0.0, -torch.inf)[None, None]

    def theirs(q, k, v, sinks):
        layer = SimpleNamespace(sinks=sinks, num_key_value_groups=3, training=False)
        return eager_attention_forward(layer, q, k, v, mask, scaling=SCALE)[0].transpose(1, 2)

    compare(theirs, KEYS, el.jit, causal=True, window=128)
