"""All the checks, and running them and the measurements one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from einloom._selftest import checking, speeds
from einloom._selftest.checking import Finding, MachineCheck
from einloom._selftest.decoding import decoding_checks
from einloom._selftest.machine import anonymous
from einloom._selftest.mixers import mixer_checks
from einloom._selftest.operations import operation_checks
from einloom._selftest.products import product_checks
from einloom._selftest.special_values import special_value_checks
from einloom._selftest.speeds import Speed, Trial
from einloom._terminal.progress import announcing

T = TypeVar("T", MachineCheck, Trial)
R = TypeVar("R", Finding, Speed)


def all_checks() -> list[MachineCheck]:
    """The simplest first, so that the first failure is likely to be the cause of the others."""
    return [*operation_checks(), *special_value_checks(), *product_checks(), *mixer_checks(), *decoding_checks()]


def run_checks(device: str) -> list[Finding]:
    return _one_by_one("check", all_checks(), checking.judge, device)


def measure_speeds(device: str) -> list[Speed]:
    return _one_by_one("speed", list(speeds.trials()), speeds.measure, device)


def _one_by_one(noun: str, items: Sequence[T], run: Callable[[T, str], R], device: str) -> list[R]:
    results = []
    with announcing() as announce:
        for number, item in enumerate(items, 1):
            announce(f"{noun} {number}/{len(items)}: {item.name}")
            result = run(item, device)
            results.append(result._replace(problem=result.problem and anonymous(result.problem)))
    return results
