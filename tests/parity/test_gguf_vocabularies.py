"""Vocabularies in GGUF files: llama.cpp's real ones with the ids that it lists, and all its pre-tokenizers."""

import ctypes
import json
import random
import re
from contextlib import closing
from functools import cache

import gguf
import numpy as np
import pytest
import tokenizers

import einloom as el
from einloom._formats.config import Settings
from einloom._formats.gguf.file import read_gguf_file
from einloom._formats.gguf.pretokenizers import PRE_TOKENIZERS
from einloom._formats.gguf.tokenizer import tokenizer_documents
from einloom._text.tokenizer import Tokenizer
from tests.support.gguf_files import tiny_gguf
from tests.support.llama_cpp_source import unpack_vocabularies

WITH_IDS = [
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]
WITHOUT_IDS = ["aquila", "baichuan", "gpt-neox", "nomic-bert-moe"]
REFUSED = {"mmbert", "nemotron-3.5-embed", "soprano", "whitespace"}
PARTS = [
    *("the", "The", "HelloWorld", "XMLHttp", " a", "I'LL", "'s", "don't", "'Re", "IMGIMGABZ", "<sentinel:3>"),
    *(" ", "  ", "    ", " " * 30, "\n", "\n\n", "\n" * 33, "\r\n", "\t", "\x00", "\x1c", "\x7f"),
    *("7", "42", "1234567", "3.14", "٣٤", "²", "Ⅳ", "é", "e\u0301", "über", "õ", "ß", "İ", "ﬁ", "\uff21"),
    *("Привет", "ΟΔΟΣ", "你好", "\U00020000", "こんにちは", "カタ", "ㄅ", "한국어", "नमस्ते", "ไทย", "مرحبا"),
    *("...", "$<+", "`", "~", "/", "//\n", "(a|b)", "_", "=" * 20, "\uff0c", "。", "\uff01", "“", "▁"),
    *("🧵", "👨\u200d👩\u200d👧", "\u200b", "\ufffd", "\ue000"),
]
# Not beside added tokens: one that swallows blanks takes these too, as in Transformers, while llama.cpp's does not.
WIDE_BLANKS = ["\u3000", "\u2003", "\u00a0", "\u0085"]


def texts_of(parts, count):
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randrange(9))) for _ in range(count)]


class Peer:
    def __init__(self, path):
        self.library = pytest.importorskip("llama_cpp", reason="`make test-all` builds it")
        self.library._logger.set_verbose(False)
        options = self.library.llama_model_default_params()
        options.vocab_only = True
        self.model = self.library._internals.LlamaModel(path_model=str(path), params=options, verbose=False)

    def encode(self, text):
        return self.model.tokenize(text.encode(), add_bos=True, special=True)

    def decode(self, ids):
        """The pieces that llama.cpp shows while it generates."""
        buffer, text = ctypes.create_string_buffer(1024), b""
        for token in ids:
            size = self.library.llama_token_to_piece(self.model.vocab, token, buffer, len(buffer), 0, True)
            text += buffer.raw[:size]
        return text.decode(errors="replace")

    def endings(self):
        return [n for n in range(self.model.n_vocab()) if self.library.llama_vocab_is_eog(self.model.vocab, n)]

    def close(self):
        self.model.close()


def read(path):
    documents = tokenizer_documents(Settings(read_gguf_file(path).metadata, path))
    return Tokenizer(json.dumps(documents["tokenizer.json"]), path), documents


def assert_alike(ours, peer, texts):
    for text in texts:
        ids = peer.encode(text)
        assert ours.encode(text) == ids, ascii(text)
        pieces = peer.decode(ids)
        assert ours.decode(ids) in (pieces, pieces.removeprefix(" ")), ascii(text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack_vocabularies(tmp_path_factory.mktemp("vocabularies"))


def listed(path):
    """Each test text with its ids."""
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


def test_no_vocabulary_or_pre_tokenizer_is_left_out(folder):
    for pattern, names in [("*.gguf", WITH_IDS + WITHOUT_IDS), ("*.gguf.out", WITH_IDS)]:
        assert {path.name.split(".")[0].removeprefix("ggml-vocab-") for path in folder.glob(pattern)} == set(names)
    source = (folder / "llama-vocab.cpp").read_text(encoding="utf-8")
    assert set(re.findall(r'tokenizer_pre == "(.+?)"', source)) == PRE_TOKENIZERS.keys() | REFUSED


@pytest.mark.parametrize("name", WITH_IDS + WITHOUT_IDS)
def test_a_real_vocabulary(folder, name):
    ours, documents = read(path := folder / f"ggml-vocab-{name}.gguf")
    for text, ids in listed(path) if name in WITH_IDS else ():
        assert ours.encode(text, add_special_tokens=False) == ids, ascii(text)
        assert name == "bert-bge" or ours.decode(ids) == text
    added = [token["content"] for token in documents["tokenizer.json"]["added_tokens"]]
    with closing(Peer(path)) as peer:
        assert_alike(ours, peer, texts_of(PARTS + WIDE_BLANKS, 300) + texts_of(PARTS + added[:12] + added[-12:], 300))
        assert documents["generation_config.json"]["eos_token_id"] == peer.endings()
        last = range(peer.model.n_vocab())[-30:]  # which often only pad the vocabulary
        assert ours.decode(last).strip() == peer.decode(last).strip()


@pytest.mark.parametrize("name", ["bert-bge", "deepseek-coder", "phi-3"])
def test_a_model_with_a_real_vocabulary_also_after_saving(folder, tmp_path, name):
    metadata = read_gguf_file(path := folder / f"ggml-vocab-{name}.gguf").metadata

    def graft(writer):
        for key in [key for key in writer.kv_data[0] if key.startswith("tokenizer.")]:
            del writer.kv_data[0][key]
        for key, value in metadata.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        width = writer.tensors[0].pop("token_embd.weight").shape[1]
        writer.tensors[0].pop("output.weight", None)
        rows = np.random.default_rng(0).normal(size=(len(metadata["tokenizer.ggml.tokens"]), width))
        writer.add_tensor("token_embd.weight", rows.astype(np.float16))

    model = el.models.load(tiny_gguf(tmp_path / "m.gguf", finish=graft))
    model.save(tmp_path / "saved")
    for tokenizer in (model.tokenizer, el.models.load(tmp_path / "saved").tokenizer):
        assert all(tokenizer.encode(text, add_special_tokens=False) == ids for text, ids in listed(path))
    answer = model.generate("Hello world", 4, ignore_eos=True)
    assert answer.text.strip() == model.tokenizer.decode(answer.tokens, skip_special_tokens=True).strip() != ""


@cache
def merging_everything(is_byte_level):
    """Tokens and merges that were learnt from unsplit text, so that a split in the wrong place shows in the ids."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    if is_byte_level:
        learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        learner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=4000, initial_alphabet=alphabet, show_progress=False)
    parts = [part for part in PARTS + WIDE_BLANKS if part != "\x00"]  # llama.cpp reads a token only up to a NUL
    learner.train_from_iterator(texts_of(parts, 1000), trainer)
    model = json.loads(learner.to_str())["model"]
    # No merge makes these, so they show whether a whole word is looked up first.
    whole_words = [word for word in ("he", "XML", "ELLO") if word not in model["vocab"]]
    return sorted(model["vocab"], key=model["vocab"].get) + whole_words, [" ".join(pair) for pair in model["merges"]]


def write_vocabulary(path, pre, is_byte_level=True, extra=(), finish=lambda writer: None):
    pieces, merges = merging_everything(is_byte_level)
    spelt_bytes = [] if is_byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    kinds = {"<s>": "CONTROL", "</s>": "CONTROL"} | dict.fromkeys(spelt_bytes, "BYTE")
    kinds |= dict.fromkeys([*pieces, *extra], "NORMAL")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(list(kinds))
    writer.add_token_types([gguf.TokenType[kind] for kind in kinds.values()])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    finish(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_a_pre_tokenizer(tmp_path, pre):
    path = write_vocabulary(tmp_path / "v.gguf", pre, PRE_TOKENIZERS[pre].is_byte_level)
    with closing(Peer(path)) as peer:
        assert_alike(read(path)[0], peer, [*texts_of(PARTS + WIDE_BLANKS, 300), "he", "XML", "ELLO"])


def test_a_space_before_the_first_word_only(tmp_path):
    def finish(writer):
        writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", "first")

    path = write_vocabulary(tmp_path / "v.gguf", "sarvam-moe", is_byte_level=False, finish=finish)
    with closing(Peer(path)) as peer:
        assert_alike(read(path)[0], peer, texts_of([*PARTS, "<s>", "</s>", "\N{SNOWMAN}"], 500))


@pytest.mark.parametrize(
    "extra",
    [
        ("<|end|>", "<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|fim_prefix|>"),
        ("<|end|>", "<|return|>", "<|call|>", "<|channel|>", "<|start|>"),
        ("<end_of_turn>", "<｜end▁of▁sentence｜>", "[EOT]"),
    ],
)
def test_tokens_that_are_known_by_their_spelling(tmp_path, extra):
    ours, documents = read(path := write_vocabulary(tmp_path / "v.gguf", "qwen2", extra=extra))
    with closing(Peer(path)) as peer:
        assert documents["generation_config.json"]["eos_token_id"] == peer.endings()
        ids = peer.encode(" ".join(extra))
        assert ours.encode(" ".join(extra)) == ids
        assert ours.decode(ids, skip_special_tokens=True) == peer.model.detokenize(ids).decode()


@pytest.mark.parametrize("pre", sorted(REFUSED))
def test_the_other_pre_tokenizers_are_refused_by_name(tmp_path, pre):
    with pytest.raises(el.CheckpointError, match=f'tokenizer.ggml.pre = "{pre}" is not supported'):
        read(write_vocabulary(tmp_path / "v.gguf", pre))


def test_a_normalising_table_that_is_cut_short(tmp_path):
    def finish(writer):
        writer.add_tokenizer_model("t5")
        writer.add_precompiled_charsmap(b"\xff" * 8)

    with pytest.raises(el.CheckpointError, match="precompiled_charsmap must be"):
        read(write_vocabulary(tmp_path / "v.gguf", "default", finish=finish))


def test_a_chat_with_tools_takes_the_file_s_template_for_them(tmp_path):
    def finish(writer):
        writer.add_chat_template([{"name": "default", "template": "the"}, {"name": "tool_use", "template": "cat"}])

    model, chat = el.models.load(tiny_gguf(tmp_path / "m.gguf", finish=finish)), [{"role": "user", "content": ""}]
    with pytest.warns(UserWarning, match="tool"):
        with_tools = model.encode_prompt(chat, tools=[{"type": "function", "function": {"name": "f"}}])
    assert model.tokenizer.decode(with_tools, skip_special_tokens=True) == "cat"
