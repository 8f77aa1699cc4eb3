"""`einloom selftest`."""

from __future__ import annotations

import json
import textwrap
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from einloom._cli.options import debug_option
from einloom._terminal.text import aligned, harmless

if TYPE_CHECKING:
    from einloom._selftest.checking import Finding
    from einloom._selftest.speeds import Speed

_DISAGREES = 1
_LINES_OF_A_PROBLEM = 8  # a compiler's log can have hundreds


@click.command()
@click.option("--device", default="cpu", metavar="NAME", help="What to test: cpu, cuda, cuda:N or mlx.")
@click.option("--json", "as_json", is_flag=True, help="Print every check, as JSON.")
@debug_option
def selftest(device: str, as_json: bool) -> None:
    """Check that a device computes correctly, and measure its speed.

    Paste the output into a bug report. The exit status is 1 if a check fails, and 2 if the device is absent.
    """
    from einloom._backends.registry import find_device
    from einloom._selftest import machine, suite

    settings = machine.settings()  # before a back end adds its own
    target = find_device(device)
    versions, hardware = machine.versions(target), machine.hardware(target)
    if not as_json:  # at once, in case a kernel kills the process
        facts = versions | {"device": target.name} | hardware | settings
        click.echo(harmless(aligned(list(facts.items()))) + "\n")
    started = time.monotonic()
    findings = suite.run_checks(target.name)
    if not as_json:
        click.echo(harmless(_verdict(findings, time.monotonic() - started)) + "\n")
    speeds = suite.measure_speeds(target.name)
    if as_json:
        described = {"device": target.name, "versions": versions, "hardware": hardware, "settings": settings}
        results = {"checks": [each._asdict() for each in findings], "speeds": [each._asdict() for each in speeds]}
        click.echo(json.dumps(described | results, indent=2, allow_nan=False))
    else:
        click.echo(harmless(aligned([_speed_row(speed) for speed in speeds])))
    if not all(finding.passed for finding in findings):
        raise SystemExit(_DISAGREES)


def _verdict(findings: Sequence[Finding], seconds: float) -> str:
    """Failures with one cause are listed together: after a GPU's fault, every later call has the same error."""
    names_by_problem: dict[str, list[str]] = {}
    for finding in findings:
        if finding.problem is not None:
            names_by_problem.setdefault(finding.problem, []).append(finding.name)
    lines = []
    for problem, names in names_by_problem.items():
        lines.append(f"FAILED {'; '.join(names)}")
        lines += [textwrap.indent(line, "    ") for line in problem.splitlines()[:_LINES_OF_A_PROBLEM]]
    failed = sum(not finding.passed for finding in findings)
    outcome = f"{failed} of {len(findings)} checks FAILED" if failed else f"all {len(findings)} checks passed"
    return "\n".join([*lines, f"{outcome} in {seconds:.0f} s"])


def _speed_row(speed: Speed) -> tuple[str, str, str]:
    if speed.value is None:
        return speed.name, "not measured", str(speed.problem).partition("\n")[0]
    digits = ",.0f" if speed.value >= 100 else ".3g"
    return speed.name, f"{speed.value:{digits}} {speed.unit}", str(speed.size)
