"""A tokenizer from the disk cache is the one that its file describes."""

import json

import pytest
import tokenizers

import einloom as el
from einloom._backends import disk_cache
from einloom._formats.gguf import file, tokenizer
from einloom._text import tokenizer_cache
from einloom._text.tokenizer_cache import build_backend
from tests.support.gguf_files import metadata_of, rewritten, split_gguf, tiny_gguf
from tests.support.tokenizers import byte_level, sentence_piece, word_piece

TEXT = "the <s>cat äå 🙂 <tool>  <mask> the</s>"


@pytest.fixture(autouse=True)
def caching_the_smallest(monkeypatch, tmp_path):
    monkeypatch.setenv("EINLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tokenizer_cache, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(file, "_LONG_LIST", 3)


def with_added_tokens():
    backend = sentence_piece()
    backend.add_tokens(["<tool>", tokenizers.AddedToken("<mask>", lstrip=True, normalized=False, single_word=True)])
    backend.enable_padding(pad_token="<unk>")
    return backend


def with_suffixes():
    options = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>", "ignore_merges": True}
    vocabulary = {"t": 0, "##h": 1, "th": 2, "##e</w>": 3, "the</w>": 7, "?": 4}
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("t", "##h")], unk_token="?", **options))


@pytest.mark.parametrize("make", [byte_level, sentence_piece, with_added_tokens, with_suffixes, word_piece])
def test_it_is_built_again_from_its_parts(make):
    definition = make().to_str()
    first, second = build_backend(definition), build_backend(definition)
    assert json.loads(second.to_str()) == json.loads(first.to_str()) == json.loads(definition)
    assert second.encode(TEXT).ids == first.encode(TEXT).ids
    (entry,) = disk_cache.entries("vocabularies")
    assert (entry.size > 100) == (make is not word_piece)


def test_a_gguf_files_documents_are_written_once_for_each_vocabulary(tmp_path, monkeypatch):
    written, write = [], tokenizer.tokenizer_documents
    monkeypatch.setattr(tokenizer, "tokenizer_documents", lambda metadata: written.append(1) or write(metadata))
    path = tiny_gguf(tmp_path / "m.gguf")
    first, second = (el.models.load(path).tokenizer.encode("a the") for _ in range(2))
    assert first == second and len(written) == 1

    tokens = metadata_of(path)["tokenizer.ggml.tokens"]
    a, b = tokens.index("a"), tokens.index("b")
    tokens[a], tokens[b] = "b", "a"
    rewritten(path, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens}).replace(path)
    assert first[0] == a and el.models.load(path).tokenizer.encode("a the") == [b, *first[1:]]


def test_a_split_file_and_a_truncated_one(tmp_path):
    whole, parts = tiny_gguf(tmp_path / "m.gguf"), split_gguf(tmp_path / "parts" / "m.gguf")
    assert el.models.load(parts[-1]).tokenizer.encode(TEXT) == el.models.load(whole).tokenizer.encode(TEXT)
    content = whole.read_bytes()
    (tmp_path / "cut.gguf").write_bytes(content[: content.index(b"tokenizer.ggml.tokens") + 500])
    with pytest.raises(el.CheckpointError, match=r"truncated.*in the value of 'tokenizer\.ggml\.tokens'"):
        el.models.load(tmp_path / "cut.gguf")
