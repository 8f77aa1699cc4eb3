"""A mixture of experts, a hybrid and a model with windows: prefill and decoding, beside llama.cpp on the same file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import einloom as el
from benchmarks import engines, llama, shapes
from benchmarks.gguf_export import requantise
from benchmarks.harness import Comparison
from benchmarks.llama_cpp_converter import Conversion, convert
from einloom._formats.files import replacing

_KIND = "Q4_K_M"
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_LABELS = {"granite": "Granite 1B-A400M", "qwen3.5-0.8b": "Qwen3.5 0.8B", "gemma-3-1b": "Gemma 3 1B"}
_PREFILLED = 256


def compare() -> Iterator[Comparison]:
    for name, label in _LABELS.items():
        with llama.opened(mixed(name)) as (model, peer):
            prefill = engines.prefill(f"{label} {_KIND}, prefill {_PREFILLED}", model, peer, _KIND, 1.5, _PREFILLED)
            decode = engines.decode(f"{label} {_KIND}, decode", model, peer, _KIND, 1.1)
            # The machine's limits are worked out for a dense model in which every layer attends to all.
            yield from (replace(comparison, limit=None) for comparison in (prefill, decode))


def mixed(name: str) -> Path:
    """From llama.cpp's converter and quantiser. That takes minutes, so the file is kept with those of `files`."""
    path = Path(os.environ["BENCHMARK_FILES"], f"{name}-{_KIND}.gguf")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch, replacing(path) as unfinished:
            is_random, whole = name in shapes.CONFIGS, Path(scratch, "whole.gguf")
            folder = _random(name, Path(scratch)) if is_random else el.models.load(_GRANITE)._checkpoint.folder
            convert([Conversion(folder, whole, "bf16", has_made_up_tokenizer=is_random)])
            requantise(whole, unfinished, _KIND)
    return path


def _random(name: str, folder: Path) -> Path:
    write_filler_tokenizer(shapes.write_random(name, folder), shapes.CONFIGS[name]["vocab_size"])
    return folder


def write_filler_tokenizer(folder: Path, size: int) -> None:
    """The converter drops the rows of Gemma's embedding for which there is no token."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    pieces += (f"filler{number}" for number in range(len(pieces), size))
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("a", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
