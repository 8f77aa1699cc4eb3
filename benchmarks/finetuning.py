"""Steps of LoRA on chats, of DPO and of GRPO, against TRL's trainers at the fastest of their settings."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import datasets
import numpy as np
import peft
import torch
import transformers
import trl

import einloom as el
from benchmarks import conversations
from benchmarks.harness import MODEL, Comparison, interleave, milliseconds, seconds
from benchmarks.steppers import stepper

CHATS, PAIRS, PROMPTS, GROUP, MAX_TOKENS = 8, 4, 2, 8, 64
_LR = 1e-6  # so that the model, and the length of its answers, stays as it is

# TRL's defaults are for GPUs. On a CPU, recomputing and bfloat16 slow it down.
_ON_A_CPU = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "optim": "adamw_torch_fused"}
_SILENT = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}


class _Stopwatch(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_, **__) -> None:
        self.seconds = time.perf_counter() - self._start


class _Peer:
    """A trainer whose every run is one step over all of the records."""

    def __init__(self, kind: str, records: list[dict], options: dict, **arguments) -> None:
        config = getattr(trl, f"{kind}Config")(
            tempfile.gettempdir(), max_steps=1, learning_rate=_LR, **_ON_A_CPU, **_SILENT, **options
        )
        self._stopwatch = _Stopwatch()
        self._trainer = getattr(trl, f"{kind}Trainer")(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
            args=config,
            train_dataset=datasets.Dataset.from_list(records),
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[self._stopwatch],
            **arguments,
        )
        self._trainer.remove_callback(transformers.PrinterCallback)
        self.first_loss = self._trainer.train().training_loss

    def __call__(self) -> float:
        self._trainer.train()
        return self._stopwatch.seconds


def _in_batches(size: int, total: int, **more) -> dict:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": total // size, **more}


def _fastest(make: Callable[[dict], _Peer], candidates: dict[str, dict]) -> tuple[str, _Peer]:
    tried = []
    for name, options in candidates.items():
        peer = make(options)
        tried.append((min(peer(), peer()), name, peer))
        print(f"TRL, {name}: {milliseconds(tried[-1][0])}", file=sys.stderr)
        tried = [min(tried)]
    return tried[0][1:]


def _against(work: str, ours: Callable[[], object], name: str, theirs: _Peer, goal: float) -> Comparison:
    timings = interleave(partial(seconds, ours), theirs, rounds=5)
    return Comparison(work, f"TRL {name}", *timings, milliseconds, goal)


def _chats(model) -> Comparison:
    records = conversations.chats(CHATS)
    candidates = {
        "padded": _in_batches(CHATS, CHATS),
        "one chat at a time": _in_batches(1, CHATS),
        "in pairs of like length": _in_batches(2, CHATS, train_sampling_strategy="group_by_length"),
        "without padding": _in_batches(CHATS // 2, CHATS, padding_free=True, max_length=None),
    }
    ours, (name, theirs) = stepper(model, records, lr=_LR), _fastest(partial(_Peer, "SFT", records), candidates)
    # TRL also learns the line end after each answer's stop token.
    np.testing.assert_allclose(ours()["loss"], theirs.first_loss, rtol=0.03)
    return _against(f"LoRA on {CHATS} chats of uneven length", ours, name, theirs, goal=3)


def _preferences(model) -> Comparison:
    records = conversations.preferences(PAIRS)
    candidates = {"padded": _in_batches(PAIRS, PAIRS), "one pair at a time": _in_batches(1, PAIRS)}
    ours = stepper(model, records, method="dpo", lr=_LR)
    name, theirs = _fastest(partial(_Peer, "DPO", records), candidates)
    np.testing.assert_allclose(ours()["loss"], theirs.first_loss, rtol=1e-4)
    return _against(f"a DPO step on {PAIRS} pairs", ours, name, theirs, goal=2.5)


def _rewards(model) -> Comparison:
    def rewards(completions, **_) -> list[int]:
        return [message["content"].count("e") for (message,) in completions]

    records, answers = conversations.prompts(PROMPTS), PROMPTS * GROUP
    sampling = {"num_generations": GROUP, "max_completion_length": MAX_TOKENS}
    candidates = {f"in batches of {size}": _in_batches(size, answers, **sampling) for size in (answers, 4)}
    options = {"method": "grpo", "group": GROUP, "max_tokens": MAX_TOKENS, "lr": _LR}
    ours = stepper(model, records, lambda completion, _: completion.count("e"), **options)
    name, theirs = _fastest(partial(_Peer, "GRPO", records, reward_funcs=rewards), candidates)
    assert ours()["mismatch"] < 1e-3
    return _against(
        f"a GRPO step, {PROMPTS} × {GROUP} answers of up to {MAX_TOKENS} tokens", ours, name, theirs, goal=5
    )


def compare() -> Iterator[Comparison]:
    datasets.disable_progress_bars()
    for comparison in (_chats, _preferences, _rewards):
        yield comparison(el.models.load(MODEL))
