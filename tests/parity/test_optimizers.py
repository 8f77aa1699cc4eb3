import numpy as np
import pytest
import torch
import transformers

from einloom import optim
from tests.optim.test_optimizers import STEPS, assert_close, descend, draw, gradients


def descend_in_torch(kind, options, dtype, clip_norm=None, warmup=None):
    params = {name: torch.tensor(value, requires_grad=True) for name, value in draw(0, dtype).items()}
    optimizer = getattr(torch.optim, kind)(params.values(), **options)
    if warmup is not None:
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, STEPS)
    for grads in gradients(dtype):
        for name, p in params.items():
            p.grad = torch.tensor(grads[name])
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(params.values(), clip_norm)
        optimizer.step()
        if warmup is not None:
            schedule.step()
    return {name: p.detach().numpy() for name, p in params.items()}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize(
    ("kind", "options", "clip_norm"),
    [
        ("SGD", {"lr": 0.1}, None),
        ("SGD", {"lr": 0.05, "momentum": 0.9}, None),
        ("AdamW", {}, None),
        ("AdamW", {"lr": 0.1, "betas": (0.0, 0.7), "eps": 1e-2, "weight_decay": 0.0}, None),
        ("AdamW", {"lr": 0.1, "weight_decay": 0.3}, 1.0),
    ],
)
def test_steps_equal_pytorchs(kind, options, clip_norm, dtype, tolerance, compiled):
    optimizer = optim.sgd(**options) if kind == "SGD" else optim.adamw(**options, clip_norm=clip_norm)
    params, state = descend(optimizer, draw(0, dtype), gradients(dtype), compiled)
    assert_close(params, descend_in_torch(kind, options, dtype, clip_norm), tolerance)
    assert state["step"].item() == STEPS


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("warmup", [0, 3])
def test_a_schedule_follows_transformers(warmup, compiled):
    optimizer = optim.adamw(optim.warmup_cosine(peak=0.1, warmup=warmup, steps=STEPS))
    params, _ = descend(optimizer, draw(0), gradients(np.float32), compiled)
    assert_close(params, descend_in_torch("AdamW", {"lr": 0.1}, np.float32, warmup=warmup), 1e-6)
