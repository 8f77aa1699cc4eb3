"""Generation on each GPU that this machine has, against Transformers on the same one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks import generation
from benchmarks.harness import Comparison


def compare() -> Iterator[Comparison]:
    devices = [("cuda:0", "cuda:0")] * torch.cuda.is_available() + [("mlx", "mps")] * torch.backends.mps.is_available()
    if not devices:
        sys.exit("PyTorch sees no GPU here; for NVIDIA's, install a CUDA build of it")
    for ours, theirs in devices:
        for row in generation.in_float32(ours, theirs):
            yield replace(row, work=f"{row.work} on {ours}", goal=None, limit=None)
