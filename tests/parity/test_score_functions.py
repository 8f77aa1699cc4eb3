"""Attention with a score function, and all its gradients, against the plain formula in PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import einloom as el
from tests.support.score_functions import VARIANTS, operands, plain, with_gradients

OPTIONS = {
    "whole": ((37, 37), {}),
    "a window over a cache": ((21, 170), {"causal": True, "window": 150, "kv_length": np.array([170, 30])}),
    "one query under a cap": ((1, 50), {"softcap": 2.0}),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("lengths", "options"), OPTIONS.values(), ids=OPTIONS)
def test_against_pytorch(name, lengths, options):
    variant, (q, k, v, seed) = VARIANTS[name], operands(*lengths)
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (q, k, v, *variant.learnt)]
    output = plain(torch, *leaves[:3], variant.bound(torch, leaves[3:]), **options)
    wanted = [output, *torch.autograd.grad(output, leaves, torch.tensor(seed).double(), materialize_grads=True)]
    f = with_gradients(lambda xp, s, at, *learnt: variant.bound(xp, learnt)(s, at), **options)
    for run in (f, el.jit(f)) if "window" in options else (f,):
        got = el.tree.flatten(run(q, k, v, seed, *variant.learnt))[0]
        for own, expected in zip(got, wanted, strict=True):
            expected = expected.detach().numpy()
            assert_allclose(own.numpy(), expected, atol=2e-5 * max(np.abs(expected).max(), 1), equal_nan=False)
