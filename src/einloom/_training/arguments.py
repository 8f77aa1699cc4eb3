"""The options of `finetune`, each checked by itself, and sorted by who takes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from einloom._errors import ArgumentError
from einloom._training.settings import flag

LOADING_OPTIONS = ("adapter", "quantize", "precision", "device", "shards", "revision", "context", "chat_template")


class _Allowed(NamedTuple):
    wanted: str
    read: Callable[[Any], Any]  # gives the plain value that a checkpoint stores, or None for one that is refused


def _whole(lowest: int, highest: int = 2**31 - 1) -> _Allowed:
    def read(value: Any) -> int | None:
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        return int(value) if is_whole and lowest <= int(value) <= highest else None

    return _Allowed(f"a whole number from {lowest} to {highest:,}", read)


def _number(wanted: str, is_allowed: Callable[[float], bool]) -> _Allowed:
    def read(value: Any) -> float | None:
        is_finite = isinstance(value, Real) and not isinstance(value, bool) and -math.inf < value < 1e300  # type: ignore[operator]
        return float(value) if is_finite and is_allowed(float(value)) else None

    return _Allowed(wanted, read)


def _choice(*names: str) -> _Allowed:
    def read(value: Any) -> str | None:
        return value.lower() if isinstance(value, str) and value.lower() in names else None

    return _Allowed(f"{', '.join(names[:-1])} or {names[-1]}", read)


def _layer_names(value: Any) -> tuple[str, ...] | None:
    texts = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(text, str) for text in texts):
        return None
    if isinstance(value, set | frozenset):  # whose order differs between processes
        texts.sort()
    return tuple(name for text in texts for name in text.replace(",", " ").split()) or None


_SWITCH = _Allowed("True or False", lambda value: bool(value) if isinstance(value, bool | np.bool_) else None)
_POSITIVE = _number("a finite number above 0", lambda x: x > 0)
_NOT_NEGATIVE = _number("a finite number, 0 or more", lambda x: x >= 0)
_OF_THE_RUN = {
    "full": _SWITCH,
    "lora_rank": _whole(1, 4096),
    "lora_alpha": _POSITIVE,
    "lora_targets": _Allowed("names of layers, such as q_proj,v_proj", _layer_names),
    "steps": _whole(1),
    "epochs": _whole(1),
    "lr": _POSITIVE,
    "batch_size": _whole(1, 4096),
    "grad_accum": _whole(1),
    "max_length": _whole(2),
    "seed": _whole(0, 2**63 - 1),
    "save_every": _whole(1, 2**63 - 1),
    "method": _choice("sft", "dpo", "grpo"),
    "beta": _NOT_NEGATIVE,
    "group": _whole(2, 1024),
    "max_tokens": _whole(1),
    "temperature": _number("a number from 0.01 to 100", lambda x: 0.01 <= x <= 100),
    "weight_decay": _NOT_NEGATIVE,
    "schedule": _choice("cosine", "linear", "constant"),
    "warmup": _number(
        "a share of the steps below 1, or a whole number of them", lambda x: 0 <= x < 1 or (x > 0 and x.is_integer())
    ),
    "lora_dropout": _number("a share from 0 to below 1", lambda x: 0 <= x < 1),
    "recompute": _SWITCH,
    "eval_split": _number("a share between 0 and 1, such as 0.1", lambda x: 0 < x < 1),
    "keep_best": _SWITCH,
}
_OF_THE_CALL = {"resume": _SWITCH, "preview": _SWITCH, "threads": _whole(1)}
_CHECKED_IN_USE = ("eval_data", "columns", "reward")


@dataclass
class FinetuneArguments:
    given: dict[str, Any] = field(default_factory=dict)  # those among `RunSettings`
    loading: dict[str, Any] = field(default_factory=dict)  # for `load`
    resume: bool = False
    preview: bool = False
    threads: int | None = None
    eval_data: Any = None
    columns: Any = None
    reward: Any = None


def read_arguments(options: Mapping[str, Any]) -> FinetuneArguments:
    """An option that is None counts as left out."""
    known = [*_OF_THE_RUN, *_OF_THE_CALL, *LOADING_OPTIONS, *_CHECKED_IN_USE]
    arguments = FinetuneArguments()
    for name, value in options.items():
        if name not in known:
            raise _unknown(name, known)
        if value is None:
            continue
        if name in _OF_THE_RUN:
            arguments.given[name] = _checked(name, value, _OF_THE_RUN[name])
        elif name in LOADING_OPTIONS:
            arguments.loading[name] = value
        elif name in _OF_THE_CALL:
            setattr(arguments, name, _checked(name, value, _OF_THE_CALL[name]))
        else:
            setattr(arguments, name, value)
    if arguments.eval_data is not None and "eval_split" in arguments.given:
        raise ArgumentError("give --eval-data or --eval-split, not both")
    return arguments


def _checked(name: str, value: Any, allowed: _Allowed) -> Any:
    if (plain := allowed.read(value)) is None:
        raise ArgumentError(f"{flag(name)} must be {allowed.wanted}, not {value!r:.80}")
    return plain


# What TRL and PEFT call them.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_checkpointing": "recompute",
    "lr_scheduler_type": "schedule",
    "load_best_model_at_end": "keep_best",
    "num_generations": "group",
    "max_completion_length": "max_tokens",
    "target_modules": "lora_targets",
    "r": "lora_rank",
    "output_dir": "out",
    "save_steps": "save_every",
}


def _unknown(name: str, known: list[str]) -> ArgumentError:
    meant = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else get_close_matches(name, known, n=1)
    advice = f"did you mean {meant[0]}?" if meant else f"it has {', '.join(sorted(known))}"
    return ArgumentError(f"finetune has no option {name!r:.80}; {advice}")
