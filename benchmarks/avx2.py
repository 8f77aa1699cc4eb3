"""SmolLM2-1.7B with nothing wider than AVX2 on either side, as on most laptops."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import files
from benchmarks.harness import HEADLINE_MODEL, Comparison
from benchmarks.llama_cpp_build import built
from einloom._backends.cpu.target import host_target
from tests.support import llama_cpp_source

_MIXES = ("Q4_K_M", "Q4_0", "Q8_0")
_PREFILLED, _STEPS, _ROUNDS = 256, 16, 3
_INSTRUCTIONS = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
_BUILD_OPTIONS = ("CMAKE_BUILD_TYPE=Release", "LLAMA_BUILD_COMMON=OFF", "GGML_NATIVE=OFF")


def compare() -> Iterator[Comparison | str]:
    if sys.platform != "linux" or "avx2" not in host_target().present:
        yield "| AVX2 | not applicable: it needs Linux and a CPU with AVX2 | | | | |"
        return
    os.environ["EINLOOM_CPU"] = "haswell"
    _load_their_kernels()
    from benchmarks import engines, llama  # only now, since these load llama.cpp

    for kind in _MIXES:
        path, name = files.mixed(HEADLINE_MODEL, kind), f"AVX2, 1.7B {kind}"
        with llama.opened(path, engines.ROOM_FOR_LONG_CONTEXT) as (model, peer):
            yield engines.prefill(f"{name}, prefill {_PREFILLED}", model, peer, kind, 1, _PREFILLED, _ROUNDS)
            decoding = engines.Decoding(model, kind, goal=1, steps=_STEPS, rounds=_ROUNDS)
            yield decoding.together(f"{name}, decode", peer, streams=1)
            yield decoding.after_long_context(
                f"{name}, decode after {engines.LONG_CONTEXT:,} tokens", peer, HEADLINE_MODEL
            )
            yield decoding.together(f"{name}, {engines.STREAMS} streams", peer)


def _load_their_kernels() -> None:
    """All of llama.cpp's kernels are in one library. The binding finds this one loaded, and so leaves its own."""
    ctypes.CDLL(str(_built_kernels()))
    import llama_cpp

    assert llama_cpp_source.NAME.endswith(f"-{llama_cpp.__version__}"), "the binding and the source package differ"
    features = llama_cpp.llama_print_system_info().decode()
    assert "AVX2 = 1" in features, features
    assert "AVX512" not in features and "VNNI" not in features, features


def _built_kernels() -> Path:
    """From llama-cpp-python's source package. The first time takes CMake and a minute."""
    folder = Path(os.environ["BENCHMARK_FILES"], "llama-avx2")
    options = *_BUILD_OPTIONS, *(f"GGML_{name}=ON" for name in _INSTRUCTIONS)
    return built(folder, "ggml-cpu", "libggml-cpu.so", options)
