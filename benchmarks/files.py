"""GGUF files from llama.cpp's own quantiser. That takes minutes, so the parts of a run share them."""

from __future__ import annotations

import os
from pathlib import Path

import einloom as el
from benchmarks.gguf_export import export, requantise
from einloom._formats.files import replacing


def mixed(source: str, kind: str) -> Path:
    """`kind` is one of llama.cpp's mixes, such as "Q4_K_M", or "BF16" for the model as it is."""
    path = Path(os.environ["BENCHMARK_FILES"], f"{source.rpartition('/')[2]}-{kind}.gguf")
    if not path.exists():
        with replacing(path) as scratch:
            if kind == "BF16":
                export(el.models.load(source)._checkpoint.folder, scratch, kind)
            else:
                requantise(mixed(source, "BF16"), scratch, kind)
    return path
