"""llama.cpp's own convert_hf_to_gguf.py, in a process of its own. One process converts many checkpoints."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tests.support.llama_cpp_source import unpack_converter

# It tries a tokenizer.model first, for which it imports a package that it does not need otherwise. It knows a
# pre-tokenizer only by the hash of a published model's ids, so it is told that of a made-up one. For Gemma 4 and Phi-3
# it takes only their own kinds of vocabulary.
_SCRIPT = """
import json, sys, types
root, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:0] = [root, root + "/gguf-py"]
import convert_hf_to_gguf, transformers
from conversion.base import TextModel
from conversion.gemma import Gemma4Model
from conversion.phi import Phi3MiniModel
sys.modules.setdefault("sentencepiece", types.SimpleNamespace(SentencePieceProcessor=None, __spec__=None))
for is_made_up, arguments in sorted(jobs):
    if is_made_up:
        TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
        Gemma4Model.set_vocab = Phi3MiniModel.set_vocab = TextModel.set_vocab
    sys.argv = ["convert", *arguments]
    convert_hf_to_gguf.main()
"""


class Conversion(NamedTuple):
    folder: Path
    path: Path
    kind: str = "f32"  # of the matrices
    has_made_up_tokenizer: bool = True
    options: tuple[str, ...] = ()


def convert(conversions: Sequence[Conversion]) -> None:
    jobs = [(each.has_made_up_tokenizer, _arguments(each)) for each in conversions]
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", _SCRIPT, unpack_converter(Path(scratch)), json.dumps(jobs)]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama.cpp's converter failed:\n{done.stderr[-3000:]}")


def _arguments(conversion: Conversion) -> list[str]:
    folder, path, kind, _, options = conversion
    # Without the block that predicts a further token, which it would otherwise insist on.
    is_qwen35 = json.loads((folder / "config.json").read_text())["model_type"].startswith("qwen3_5")
    options = (*options, "--no-mtp") if is_qwen35 and not _has_mtp(folder) else options
    return [str(folder), "--outtype", kind, "--outfile", str(path), *options]


def _has_mtp(folder: Path) -> bool:
    return "mtp_num_hidden_layers" in (folder / "config.json").read_text()
