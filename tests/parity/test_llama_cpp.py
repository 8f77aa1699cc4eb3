"""The same GGUF file in einloom and in llama.cpp."""

import ctypes
import random
import warnings
from itertools import product

import numpy as np
import pytest

import einloom as el
from benchmarks.gguf_export import export, requantise
from tests.support.checkpoints import write_checkpoint
from tests.support.families import inputs_of, write_family
from tests.support.gguf_files import split_gguf
from tests.support.llama_cpp_peer import llama_cpp, peer_logits, peer_of
from tests.support.models import smol_model
from tests.support.quantised import format_of
from tests.support.tokenizers import sentence_piece

PARTS = [
    "the",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "I'LL",
    "'s",
    "don't",
    "12345",
    "3.14",
    "é",
    "e\u0301",
    "你好",
    "🧵",
    "...",
    "$<+",
]
PARTS += ["<|im_end|>", "</s>", " a", "cat", "\u00a0", "_", "²"]


@pytest.mark.parametrize("pre", ["smollm", "gpt-2", "qwen2", "llama-bpe", "default", "SentencePiece"])
def test_token_ids(tmp_path, pre):
    folder = smol_model()._checkpoint.folder
    if pre == "SentencePiece":
        folder = write_checkpoint(tmp_path, tokenizer=sentence_piece)
    path, rng = export(folder, tmp_path / "m.gguf", "F16", pre), random.Random(0)
    ours, theirs = el.models.load(path).tokenizer, peer_of(path, vocab_only=True)
    for text in ("".join(rng.choices(PARTS, k=rng.randrange(12))) for _ in range(1000)):
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True), repr(text)


OTHER_KINDS = ["Q2_K", "Q3_K_M", "Q4_1", "Q5_0", "Q5_1", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]


@pytest.mark.parametrize(
    ("family", "kind"),
    [*product(["llama", "qwen2", "qwen3"], ["F16", "Q8_0", "Q4_0", "Q4_K_M"]), *product(["llama"], OTHER_KINDS)],
)
def test_logits_are_as_near_to_the_dequantised_model_as_llama_cpp_s(tmp_path, family, kind):
    folder, ids = write_family(tmp_path, family, hidden_size=256, head_dim=64), inputs_of(family)[0].tolist()
    if kind == "MXFP4":  # which llama.cpp's quantiser gives only to experts
        path = export(folder, tmp_path / "m.gguf", kind)
    else:
        path = requantise(export(folder, tmp_path / "whole.gguf"), tmp_path / "m.gguf", kind)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = el.models.load(path)
    assert kind == "F16" or kind.lower().removesuffix("_m") in map(format_of, model.params.values())
    exact = model.apply({name: el.tensor(weight) for name, weight in model.params.items()}, [ids]).numpy()[0]
    ours, theirs = (
        np.linalg.norm(x - exact) / np.linalg.norm(exact)
        for x in (model.logits([ids]).numpy()[0], peer_logits(path, ids))
    )
    # llama.cpp rounds activations to 16 bits, or to 8 in blocks of 32 or 256. A misread weight is off by about 1.
    assert theirs < 0.08 and ours < 1.25 * theirs


def test_a_real_model_answers_alike(tmp_path):
    whole = export(smol_model()._checkpoint.folder, tmp_path / "whole.gguf", "BF16")
    path, chat = (
        requantise(whole, tmp_path / "m.gguf", "Q8_0"),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    theirs = peer_of(path).create_chat_completion(chat, temperature=0, max_tokens=7)
    model = el.models.load(path)
    assert len(model._prompts.encode(chat).ids) == theirs["usage"]["prompt_tokens"]
    assert (
        model.generate(chat, 7).text == theirs["choices"][0]["message"]["content"] == "The capital of France is Paris."
    )


def test_parts_that_llama_cpp_wrote(tmp_path):
    parts = split_gguf(tmp_path / "wide.gguf")
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.keep_split = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, True
    assert llama_cpp.llama_model_quantize(bytes(parts[0]), bytes(tmp_path / "m"), ctypes.byref(settings)) == 0
    split = el.models.load(tmp_path / "m-00003-of-00003.gguf")
    whole = el.models.load(requantise(parts[0], tmp_path / "whole.gguf", "Q8_0"))
    assert np.array_equal(split.logits([[5, 6, 7]]), whole.logits([[5, 6, 7]]))
