"""`einloom inspect`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from einloom._cli.options import ModelLoader, debug_option, model_options
from einloom._errors import ArgumentError
from einloom._terminal.text import aligned, counted, note

if TYPE_CHECKING:
    from einloom._backends.cpu.runtime.profile import Measured, Profile


@click.command()
@model_options
@click.option(
    "--tokens", type=click.IntRange(1, 512), default=128, show_default=True, metavar="N", help="Input length."
)
@click.option("--program/--no-program", default=True, help="Whether to print the optimised program first.")
@click.option("--trace", type=click.Path(path_type=Path), metavar="FILE", help="Also write Chrome trace JSON.")
@debug_option
def inspect(load_model: ModelLoader, tokens: int, program: bool, trace: Path | None) -> None:
    """Show a model's compiled program, and where its time goes.

    MODEL is a Hugging Face id, a folder or a GGUF file.
    """
    from einloom._backends.cpu.runtime.planner import optimised
    from einloom._backends.cpu.runtime.profile import profile
    from einloom._backends.cpu.runtime.program import CpuCall
    from einloom._formats.files import replacing
    from einloom._ir.printer import format_graph

    if (load_model.device, load_model.shards) != ("cpu", 1):
        raise ArgumentError("inspect profiles the CPU's kernels in one shard; leave out --device and --shards")
    profiles: dict[str, Profile] = {}
    for name, call in load_model.any_model()._sample_calls(tokens):
        assert isinstance(call, CpuCall)
        if program and not profiles:
            click.echo(format_graph(optimised(call.variant.traced)))
        profiles[name] = profile(call)
        click.echo(f"\n{_summary(name, profiles[name])}\n{_table(profiles[name])}")
    if trace is not None:
        with replacing(trace.expanduser()) as scratch:
            scratch.write_text(json.dumps({"traceEvents": _events(profiles)}), encoding="utf-8")
        note(f"Wrote the trace to {trace}; open it in Perfetto or chrome://tracing.")


def _summary(name: str, profile: Profile) -> str:
    steps, arena = counted(len(profile.steps), "step"), f"an arena of {profile.arena_bytes / 1e6:,.2f} MB"
    return f"{name}: {profile.seconds * 1e3:,.2f} ms in {steps}, with {arena}"


def _table(profile: Profile) -> str:
    alike: dict[str, list[Measured]] = defaultdict(list)
    for step in profile.steps:
        alike[step.label].append(step)
    times = {label: sum(step.seconds for step in steps) for label, steps in alike.items()}
    rows = [("ms", "share", "runs", "GFLOP/s", "GB/s", "kernel")]
    for label in sorted(times, key=times.__getitem__, reverse=True):
        steps, seconds = alike[label], times[label]
        flops, nbytes = (sum(counts) / seconds / 1e9 for counts in zip(*[(s.flops, s.nbytes) for s in steps]))
        rates = f"{flops:,.0f}" if flops else "", f"{nbytes:,.1f}" if nbytes else ""
        rows.append((f"{seconds * 1e3:,.3f}", f"{seconds / sum(times.values()):.1%}", str(len(steps)), *rates, label))
    return aligned(rows)


def _events(profiles: Mapping[str, Profile]) -> list[dict[str, Any]]:
    """Each profile is a track, with its steps laid end to end."""
    events: list[dict[str, Any]] = []
    for track, (name, profile) in enumerate(profiles.items()):
        place, start = {"pid": 0, "tid": track}, 0.0
        events.append({"ph": "M", "name": "thread_name", "args": {"name": name}, **place})
        for label, seconds, flops, nbytes in profile.steps:
            counts = {"flops": flops, "bytes": nbytes}
            events.append({"ph": "X", "name": label, "ts": start, "dur": seconds * 1e6, "args": counts, **place})
            start += seconds * 1e6
    return events
