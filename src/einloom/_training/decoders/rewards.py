"""A user's reward function: finding it, and checking what it gives."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from einloom._errors import ArgumentError, Error
from einloom._formats.python_file import run_as_module
from einloom._training.data.tasks import Task

Reward: TypeAlias = Callable[[str, Any], Any]


class RewardError(Error):
    """The reward function raised, or gave something other than a finite number."""


def reward_function(given: object) -> Reward:
    """From a function, or from "FILE.py:FUNCTION"."""
    if callable(given):
        return given
    file, _, name = given.rpartition(":") if isinstance(given, str) else ("", "", "")
    if not (file and name.isidentifier()):
        raise ArgumentError(
            f"--reward must be a function of a completion and its record, or FILE.py:FUNCTION, not {given!r:.80}"
        )
    function = getattr(_module_from(Path(file).expanduser()), name, None)
    if not callable(function):
        raise ArgumentError(f"{file} defines no function {name}")
    return function  # type: ignore[no-any-return]


def _module_from(path: Path) -> ModuleType:
    if not path.is_file():
        raise ArgumentError(f"--reward names the file {path}, which does not exist")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import its neighbours, as a script can
    try:
        return run_as_module(path, "einloom_reward")
    except Exception as error:
        raise ArgumentError(f"running {path} for --reward raised {type(error).__name__}: {error}") from error


def reward_for(reward: Reward, completion: str, task: Task) -> float:
    case = f"the completion {completion!r:.200} of the record {task.record!r:.400}"
    try:
        given = reward(completion, dict(task.record))
    except Exception as error:
        raise RewardError(f"{task.place}: the reward raised {type(error).__name__} ({error}) for {case}") from error
    if not math.isfinite(number := _as_float(given)):
        raise RewardError(f"{task.place}: the reward is {given!r:.80}, which is not a finite number, for {case}")
    return number


def _as_float(given: Any) -> float:
    """NaN for what is no number. A tensor or an array without axes is one."""
    if not (isinstance(given, Number | np.bool_) or getattr(given, "ndim", None) == 0):
        return math.nan
    try:
        return math.nan if isinstance(given, str) else float(given)
    except (TypeError, ValueError, OverflowError):
        return math.nan
