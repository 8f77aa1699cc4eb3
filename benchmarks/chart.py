"""`python -m benchmarks.chart` draws docs/performance.svg from the first 1.7B speeds in docs/performance.md."""

from __future__ import annotations

import math
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_ROW = re.compile(r"\| 1\.7B (.+?) \| ([\d,]+) tok/s \| llama\.cpp, ([\d,]+) tok/s \| ([\d.]+)×")
_OURS, _THEIRS = "#1f4e8c", "#8a8f98"


def draw() -> Figure:
    machine, table = _PAGE.read_text(encoding="utf-8").split("\n## ")[1].split("\n", 1)
    rows = [row for row in _ROW.findall(table) if "AVX2" not in row[0]][::-1]
    labels = [row[0] for row in rows]
    ratios = [float(row[3]) for row in rows]
    figure = Figure(figsize=(8, 1 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, ratios, color=_OURS, height=0.62)
    axes.bar_label(bars, [f"{float(row[3]):.1f}×  ({row[1]} against {row[2]} tok/s)" for row in rows], padding=6)
    axes.axvline(1, color=_THEIRS, linewidth=1.2, linestyle="--")
    axes.set(xlim=(0, 1.6 * max(ratios)), title=f"SmolLM2-1.7B on two cores of an {machine}")
    ticks = range(1, math.ceil(max(ratios)) + 1)
    axes.set_xticks(ticks, ["llama.cpp" if tick == 1 else f"{tick}×" for tick in ticks])
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "einloom"}):
        draw().savefig(_PAGE.with_suffix(".svg"), metadata={"Date": None})
