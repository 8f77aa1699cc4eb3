"""`python -m benchmarks.chart` draws docs/performance.svg from the first table of docs/performance.md."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_ROW = re.compile(r"\| (.+?) \|.+?\| (.+?), .+?\| ([\d.]+)× \(([\d.]+) to ([\d.]+)\) \| ([\d.]+)×")


def draw() -> Figure:
    rows = _ROW.findall(_PAGE.read_text(encoding="utf-8").split("\n## ")[0])[::-1]
    labels = [f"{work} ({peer})" for work, peer, *_ in rows]
    ratios, lows, highs, goals = zip(*(map(float, row[2:]) for row in rows))
    figure = Figure(figsize=(8.5, 1 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.hlines(labels, lows, highs, color="#9db8d9", linewidth=5, label="range")
    axes.plot(ratios, labels, "o", color="#1f4e8c", label="median")
    axes.plot(goals, labels, "|", color="#c0392b", markersize=12, label="goal")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="einloom's speed ÷ the peer's")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8], [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "einloom"}):
        draw().savefig(_PAGE.with_suffix(".svg"), metadata={"Date": None})
