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
    for key, label, style in (("loss", "training", "-" if len(history) > 1 else "o"), ("eval_loss", "held out", "o-")):
        if entries := [entry for entry in history if key in entry]:
            axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], style, label=label)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=120)
    return True
