"""What a run was asked to do, and how that combines with the defaults and with the run that it resumes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from einloom._errors import ArgumentError
from einloom._formats.peft import ALL_LINEAR
from einloom._integers import ceil_div
from einloom._records import record

_OF_NEW_ADAPTERS = ("lora_rank", "lora_alpha", "lora_targets")
_LENGTH = ("steps", "epochs")
_MAY_CHANGE = (*_LENGTH, "save_every", "recompute")
_ONLY_FOR = {
    "beta": ("dpo", "grpo"),
    "group": ("grpo",),
    "max_tokens": ("grpo",),
    "temperature": ("grpo",),
    "lora_dropout": ("sft", "dpo"),  # GRPO must score an answer with the very model that wrote it
}


@record
class RunSettings:
    """Named as the command's options are. A checkpoint stores them all, so that later defaults cannot change a run.

    One that an older checkpoint lacks takes the value here, which must therefore be what that version did.
    """

    full: bool = False
    lora_rank: int = 8
    lora_alpha: float = 16
    lora_targets: tuple[str, ...] = (ALL_LINEAR,)
    steps: int | None = None
    epochs: int | None = 1
    lr: float = 2e-4
    batch_size: int = 4
    grad_accum: int = 1
    max_length: int | None = None
    seed: int = 0
    save_every: int = 100
    method: str = "sft"
    beta: float = 0.0
    group: int = 8
    max_tokens: int = 64
    temperature: float = 1.0
    weight_decay: float = 0.0
    schedule: str = "cosine"
    warmup: float = 0.05  # a share of the steps if it is below 1, and else their number
    lora_dropout: float = 0.0
    recompute: bool = False
    eval_split: float | None = None
    keep_best: bool = False

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.grad_accum

    def steps_per_epoch(self, examples: int) -> int:
        return ceil_div(examples, self.examples_per_step)

    def total_steps(self, examples: int) -> int:
        return self.steps or (self.epochs or 1) * self.steps_per_epoch(examples)


def check_given(given: Mapping[str, Any], has_adapter: bool, is_quantised: bool) -> None:
    """Refuse the options that contradict each other."""
    if given.get("full") and is_quantised:
        raise ArgumentError(
            "--full trains every weight in float32, so --quantize does not apply; leave one of them out"
        )
    if all(name in given for name in _LENGTH):
        raise ArgumentError("give --steps or --epochs, not both")
    for name in (*_OF_NEW_ADAPTERS, "lora_dropout"):
        if name in given and given.get("full"):
            raise ArgumentError(f"{flag(name)} does not apply, since --full trains every weight; leave one of them out")
        if name in given and has_adapter and name in _OF_NEW_ADAPTERS:
            raise ArgumentError(f"{flag(name)} does not apply, since --adapter has its own; leave one of them out")


def settle(given: Mapping[str, Any], resumed: RunSettings | None) -> RunSettings:
    """`given` has the options that the user wrote. The others are those of the resumed run, or the defaults."""
    base = _defaults(given) if resumed is None else vars(resumed)
    for name, value in given.items():
        if resumed is not None and name not in _MAY_CHANGE and value != base[name]:
            raise ArgumentError(
                f"the run to resume has {flag(name)} {base[name]}, not {value}; "
                "leave the option out, or start a new run with another --out"
            )
    length = dict.fromkeys(_LENGTH) if any(name in given for name in _LENGTH) else {}
    settings = RunSettings(**{**base, **length, **given})
    for name, methods in _ONLY_FOR.items():
        if given.get(name) and settings.method not in methods:
            raise ArgumentError(f"{flag(name)} is for --method {' or '.join(methods)}, not {settings.method}")
    if settings.method == "dpo" and not settings.beta:
        raise ArgumentError("--method dpo learns nothing with a --beta of 0; the usual one is 0.1")
    return settings


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that follow from other options."""
    defaults: dict[str, Any] = {"lora_alpha": 2 * given.get("lora_rank", RunSettings.lora_rank)}
    if given.get("full"):
        defaults["lr"] = 2e-5
    if given.get("method") == "dpo":
        defaults["beta"] = 0.1
    return defaults


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
