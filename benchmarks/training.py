"""A whole training step (forward, backward, clipping and AdamW) against PyTorch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.harness import MODEL, Comparison, interleave, megabytes, not_applicable, peak_memory, rate, seconds

ROWS, LENGTH = 4, 128
_RANK, _ALPHA, _LR = 8, 16, 1e-5

Step = Callable[[], float]  # gives the loss


class Setup(NamedTuple):
    targets: tuple[str, ...]  # of LoRA; without any, all weights are trained
    precision: str = "float32"
    compiled: bool = False  # the peer


def batch_of_ids() -> np.ndarray:
    return np.random.default_rng(0).integers(1000, 20000, (ROWS, LENGTH))


def our_step(setup: Setup) -> Step:
    """The step that `einloom finetune` runs."""
    import einloom as el
    from benchmarks.steppers import stepper_on_ids

    lora = {"lora_rank": _RANK, "lora_alpha": _ALPHA, "lora_targets": setup.targets}
    model = el.models.load(MODEL, precision=setup.precision)
    step = stepper_on_ids(model, batch_of_ids(), lr=_LR, **(lora if setup.targets else {"full": True}))
    return lambda: step()["loss"]


def their_step(setup: Setup) -> Step:
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    if setup.targets:
        targets = "all-linear" if setup.targets == ("all-linear",) else setup.targets
        model = peft.get_peft_model(model, peft.LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules=targets))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, _LR, weight_decay=0, fused=True), torch.tensor(batch_of_ids())
    forward = torch.compile(model) if setup.compiled else model

    def step() -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=setup.precision == "bfloat16"):
            loss = forward(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _speed(work: str, setup: Setup, goal: float | None) -> Comparison:
    import einloom as el
    from benchmarks import workloads

    ours, theirs = our_step(setup), their_step(setup)
    for _ in range(1 if setup.targets else 2):  # the two adapters start from different random factors
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-4 if setup.precision == "float32" else 1e-2)
    timings = interleave(lambda: seconds(ours), lambda: seconds(theirs), rounds=5)
    limit = workloads.training(el.models.load(MODEL), setup.precision, ROWS, LENGTH, full=not setup.targets)
    peer = "torch.compile" if setup.compiled else "PyTorch"
    return Comparison(work, peer, *timings, rate(ROWS * LENGTH, "tok/s"), goal, limit)


def compare() -> Iterator[Comparison | str]:
    from benchmarks import limits

    yield _speed("LoRA step, Q and V", Setup(("q_proj", "v_proj"), compiled=True), goal=2)
    for work, setup in (("LoRA step, all layers", Setup(("all-linear",))), ("full training step", Setup(()))):
        yield _speed(work, setup, goal=1.5)
        script = "from benchmarks.training import *\nstep = {}_step({})\nfor _ in range(3): step()"
        ours, theirs = ([peak_memory(script.format(side, setup))] for side in ("our", "their"))
        yield Comparison("its peak memory", "PyTorch", ours, theirs, megabytes, goal=1)
    work = "full training step, bfloat16"
    yield _speed(work, Setup((), "bfloat16"), goal=None) if limits.has_bfloat16() else not_applicable(work)
