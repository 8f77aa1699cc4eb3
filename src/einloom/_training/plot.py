"""The picture of a run's losses."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from einloom._formats.files import replacing
from einloom._training.run_folder import LogEntry


def plot_losses(history: Sequence[LogEntry], path: Path) -> bool:
    """False if matplotlib, the `plot` extra, is not installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return False
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    shown = "reward" if "reward" in history[0] else "loss"  # GRPO's loss says nothing of its progress
    curves = (shown, "training", "-" if len(history) > 1 else "o"), (f"eval_{shown}", "held out", "o-")
    for key, label, style in curves:
        if entries := [entry for entry in history if key in entry]:
            axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], style, label=label)
    axes.set(xlabel="step", ylabel=shown)
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=120)
    return True
