"""What a run was asked to do, and how that combines with the defaults and with the run that it resumes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from einloom._errors import ArgumentError
from einloom._formats.peft import ALL_LINEAR
from einloom._integers import ceil_div

_LORA = ("lora_rank", "lora_alpha", "lora_targets")
_LENGTH = ("steps", "epochs")
_MAY_CHANGE = (*_LENGTH, "save_every")


@dataclass(frozen=True)
class RunSettings:
    """Named as the command's options are. A checkpoint stores them all, so that later defaults cannot change a run."""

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

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.grad_accum

    def steps_per_epoch(self, examples: int) -> int:
        return ceil_div(examples, self.examples_per_step)

    def total_steps(self, examples: int) -> int:
        return self.steps or (self.epochs or 1) * self.steps_per_epoch(examples)


def check_given(given: Mapping[str, Any], has_adapter: bool, quantize: str | None) -> None:
    if given.get("full") and quantize:
        raise ArgumentError(
            "--full trains every weight in float32, so --quantize does not apply; leave one of them out"
        )
    if all(name in given for name in _LENGTH):
        raise ArgumentError("give --steps or --epochs, not both")
    for name in _LORA:
        if name in given and (given.get("full") or has_adapter):
            other = "--full trains every weight" if given.get("full") else "--adapter has its own"
            raise ArgumentError(f"{_option(name)} does not apply, since {other}; leave one of them out")
    for name in ("lr", "lora_alpha"):
        if name in given and not 0 < given[name] < math.inf:
            raise ArgumentError(f"{_option(name)} must be a finite number above 0, not {given[name]}")


def settle(given: Mapping[str, Any], resumed: RunSettings | None) -> RunSettings:
    """`given` has the options that the user wrote. The others are those of the resumed run, or the defaults."""
    if resumed is None:
        base = {"lora_alpha": 2 * given.get("lora_rank", RunSettings.lora_rank)} | (
            {"lr": 2e-5} if given.get("full") else {}
        )
    else:
        base = vars(resumed)
        for name, value in given.items():
            if name not in _MAY_CHANGE and value != base[name]:
                raise ArgumentError(
                    f"the run to resume has {_option(name)} {base[name]}, not {value}; "
                    "leave the option out, or start a new run with another --out"
                )
    length = dict.fromkeys(_LENGTH) if any(name in given for name in _LENGTH) else {}
    return RunSettings(**{**base, **length, **given})


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")
