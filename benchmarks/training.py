"""A whole training step (forward, backward, clipping and AdamW) against PyTorch eager, both in float32."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.harness import MODEL, Comparison, interleave, megabytes, peak_memory, rate, seconds

ROWS, LENGTH = 4, 128
_RANK, _ALPHA, _LR = 8, 16, 1e-5

Step = Callable[[], float]  # gives the loss


def _ids() -> np.ndarray:
    return np.random.default_rng(0).integers(1000, 20000, (ROWS, LENGTH))


def our_step(full: bool) -> Step:
    """The step that `einloom finetune` runs."""
    import einloom as el
    from einloom._training.step import Trainer, make_batch

    model = el.models.load(MODEL)
    model = model if full else model._with_new_adapter(_RANK, _ALPHA, ["all-linear"], seed=0)
    trainer = Trainer(model, el.optim.adamw(_LR, weight_decay=0, clip_norm=1))
    return lambda: trainer.step([make_batch(_ids())]).loss


def their_step(full: bool) -> Step:
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    if not full:
        model = peft.get_peft_model(model, peft.LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules="all-linear"))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, _LR, weight_decay=0, fused=True), torch.tensor(_ids())

    def step() -> float:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _speed(work: str, full: bool) -> Comparison:
    ours, theirs = our_step(full), their_step(full)
    for _ in range(2 if full else 1):  # the two adapters start from different random factors
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-4)
    timings = interleave(lambda: seconds(ours), lambda: seconds(theirs), rounds=5)
    return Comparison(work, "PyTorch", *timings, rate(ROWS * LENGTH, "tok/s"), goal=1.5)


def compare() -> Iterator[Comparison]:
    for kind, full in (("LoRA", False), ("full", True)):
        yield _speed(f"{kind} training step", full)
        script = "from benchmarks.training import *\nstep = {}_step({})\nfor _ in range(3): step()"
        ours, theirs = ([peak_memory(script.format(side, full))] for side in ("our", "their"))
        yield Comparison(f"{kind} training, peak memory", "PyTorch", ours, theirs, megabytes, goal=1)
