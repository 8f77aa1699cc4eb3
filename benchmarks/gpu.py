"""Generating on each GPU that this machine has, against Transformers there with `torch.compile` and a static cache.

The models have published shapes and random weights, so nothing is downloaded. The peer always runs bfloat16.
"""

from __future__ import annotations

import gc
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import einloom as el
from benchmarks import shapes, workloads
from benchmarks.harness import Comparison, interleave, new_prompt, rate, require_alike, seconds

_ROUNDS = 3
_COPIED_BYTES = 1 << 30

Generate = Callable[[list[list[int]], int], object]


class Case(NamedTuple):
    """Decoding so many tokens after the first, or with none, the prefill."""

    prompt: int = 16
    decoded: int = 128
    streams: int = 1
    temperature: float = 0
    goal: float | None = None

    def __str__(self) -> str:
        if not self.decoded:
            return f"prefill {self.prompt}"
        details = [f"{self.streams} streams"] * (self.streams > 1) + ["sampled"] * bool(self.temperature)
        return ", ".join([f"decode after {self.prompt:,}", *details])


class Subject(NamedTuple):
    label: str
    shape: str
    cases: Sequence[Case]
    changes: dict  # to its config
    mixes: Sequence[str | None] = (None,)  # None is bfloat16


# The peer's cache only grows, and each new shape of it compiles for most of a minute. So the long context comes last,
# and the other families keep six layers, which is a whole period of their patterns.
_PREFILL, _SHALLOW = Case(512, 0), {"num_hidden_layers": 6}
SUBJECTS = [
    Subject(
        "1.7B",
        "smollm2-1.7b",
        [Case(goal=1.5), Case(temperature=0.7), Case(streams=32), _PREFILL, Case(4096)],
        {},
        (None, "q4_k_m"),
    ),
    Subject("6 layers of Granite 1B-A400M", "granite-1b-a400m", [Case(), _PREFILL], _SHALLOW),
    Subject("6 layers of Qwen3.5 0.8B", "qwen3.5-0.8b", [Case(), _PREFILL], _SHALLOW),
    Subject("6 layers of Gemma 3 1B", "gemma-3-1b", [Case(), _PREFILL], _SHALLOW),
]


@dataclass
class Gpu:
    ours: str  # its name in each library
    theirs: str
    bandwidth: float  # in bytes a second


def compare() -> Iterator[Comparison]:
    names = [("cuda:0", "cuda:0")] * torch.cuda.is_available() + [("mlx", "mps")] * torch.backends.mps.is_available()
    if not names:
        sys.exit("PyTorch sees no GPU here; for NVIDIA's, install a CUDA build of it")
    for ours, theirs in names:
        gpu = Gpu(ours, theirs, _bandwidth(theirs))
        for subject in SUBJECTS:
            yield from compare_on(gpu, subject)
            torch.compiler.reset()  # or the models would share one limit on recompiling
            gc.collect()


def _bandwidth(device: str) -> float:
    """Of PyTorch's copy, counting what it reads and what it writes."""
    source, target = torch.ones((2, _COPIED_BYTES), dtype=torch.uint8, device=device)

    def copy(times: int) -> None:
        for _ in range(times):
            target.copy_(source)
        target[0].item()  # waits for them

    return 2 * 20 * _COPIED_BYTES / min(seconds(partial(copy, 20)) for _ in range(3))


def compare_on(gpu: Gpu, subject: Subject) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = shapes.write_random(subject.shape, Path(scratch), **subject.changes)
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(gpu.theirs)
        peer.generation_config.eos_token_id = None
        models = {mix: _checked(gpu, folder, mix, peer) for mix in subject.mixes}
        for case in subject.cases:
            for mix, model in models.items():
                work = f"{subject.label} {mix.upper() if mix else 'bfloat16'} on {gpu.ours}, {case}"
                yield _compared(work, gpu, case, model, peer)


def _checked(gpu: Gpu, folder: Path, mix: str | None, peer):
    """A quantised model has other weights than the peer's, so it must agree with the same blocks on the CPU."""
    held, ids = {"quantize": mix} if mix else {"precision": "bfloat16"}, np.array([new_prompt(8)])
    model = el.models.load(folder, device=gpu.ours, speculate=False, **held)
    if mix:
        wanted = el.jit(model.apply, device="cpu")(el.tree.map(lambda x: x.to("cpu"), model.params), ids).numpy()
    else:
        with torch.no_grad():
            wanted = peer(torch.tensor(ids, device=gpu.theirs)).logits.float().cpu().numpy()
    require_alike(model.logits(ids).numpy()[0, -1], wanted[0, -1])
    return model


def _compared(work: str, gpu: Gpu, case: Case, model, peer) -> Comparison:
    sampling = {"temperature": case.temperature, "top_p": 0.9} if case.temperature else {}

    def ours(prompts: list[list[int]], count: int) -> None:
        model.generate(prompts, max_tokens=count, ignore_eos=True, **sampling)

    def theirs(prompts: list[list[int]], count: int) -> None:
        given = torch.tensor(prompts, device=gpu.theirs)
        options = {"do_sample": True, "top_k": None, **sampling} if sampling else {"do_sample": False}
        options |= {"attention_mask": torch.ones_like(given), "cache_implementation": "static"}
        peer.generate(given, max_new_tokens=count, **options).tolist()

    sides = [partial(_seconds, case, generate) for generate in (ours, theirs)]
    for side in sides:
        side()  # with the round that is thrown away, both have compiled and recorded their graphs
    timings = interleave(*sides, _ROUNDS)
    # Transformers compiles its decoding steps, unless it holds a model or a cache unfit.
    is_compiled = case.decoded and hasattr(peer, "_compiled_call")
    label = f"{'compiled' if is_compiled else 'eager'} Transformers"
    show = rate(case.streams * (case.decoded or case.prompt), "tok/s")
    return Comparison(work, label, *timings, show, case.goal, _least_seconds(gpu, case, model))


def _seconds(case: Case, generate: Generate) -> float:
    def until(count: int) -> float:
        prompts = [new_prompt(case.prompt) for _ in range(case.streams)]
        return seconds(lambda: generate(prompts, count))

    return until(case.decoded + 1) - until(1) if case.decoded else until(1)


def _least_seconds(gpu: Gpu, case: Case, model) -> float | None:
    """To read the weights and the cache in each step, which is the work of a dense model that attends to all."""
    if not case.decoded or model.config.model_type != "llama":
        return None
    return case.decoded * workloads.bytes_of_a_step(model, case.decoded, case.prompt, case.streams) / gpu.bandwidth
