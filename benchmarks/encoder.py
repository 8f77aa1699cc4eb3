"""all-MiniLM-L6-v2's hidden states against OpenVINO, at the same precision and with an attention mask."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np
import torch
from transformers import AutoModel

import einloom as el
from benchmarks import limits, workloads
from benchmarks.harness import Comparison, interleave, milliseconds, not_applicable, seconds
from einloom._backends.cpu.device import CPU

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class _States(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(_MODEL, dtype=torch.float32, add_pooling_layer=False).eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.bert(ids, mask)[0]


def _at(shape: tuple[int, int], calls: int, goal: float, precision: str = "float32") -> Comparison:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then takes its stub, and reports nothing to its makers
    import openvino

    inputs = np.random.default_rng(0).integers(1000, 20000, shape), np.ones(shape, np.int64)
    # For this one shape, which is OpenVINO's quickest way.
    converted = openvino.convert_model(_States(), example_input=tuple(map(torch.tensor, inputs)), input=[shape] * 2)
    settings = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "INFERENCE_NUM_THREADS": CPU.threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.compile_model(converted, "CPU", settings).create_infer_request()
    model = el.models.load(_MODEL, precision=precision)

    def theirs() -> np.ndarray:
        return request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    error = np.linalg.norm(model.hidden_states(*inputs).numpy() - theirs()) / np.linalg.norm(theirs())
    assert error < (1e-5 if precision == "float32" else 0.05), "the two disagree on the hidden states"
    timings = interleave(
        lambda: min(seconds(lambda: model.hidden_states(*inputs)) for _ in range(calls)),
        lambda: min(seconds(theirs) for _ in range(calls)),
        rounds=11,
    )
    limit = workloads.forward(model, "F32" if precision == "float32" else "BF16", *shape, causal=False)
    return Comparison(f"MiniLM, {shape[0]} × {shape[1]}, {precision}", "OpenVINO", *timings, milliseconds, goal, limit)


def compare() -> Iterator[Comparison | str]:
    yield _at((32, 128), calls=2, goal=1)
    yield _at((32, 128), 2, 1, "bfloat16") if limits.has_bfloat16() else not_applicable("MiniLM, 32 × 128, bfloat16")
    yield _at((1, 16), calls=50, goal=1.1)
