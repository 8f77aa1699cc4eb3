"""Grammars over llama.cpp's real vocabularies, read from GGUF files."""

import json
import re

import jsonschema
import pytest

from einloom._formats.config import Settings
from einloom._formats.gguf.file import read_gguf_file
from einloom._formats.gguf.tokenizer import tokenizer_documents
from einloom._text.prompts import Prompt
from einloom._text.tokenizer import Tokenizer
from tests.support.grammars import CHAT, Walker, closed
from tests.support.llama_cpp_source import unpack_vocabularies

NAMES = ["baichuan", "deepseek-coder", "falcon", "gemma-4", "gpt-neox", "llama-bpe", "llama-spm", "phi-3", "qwen2"]
BOAT = closed(name={"type": "string", "maxLength": 12}, masts={"type": "integer", "minimum": 1, "maximum": 4})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack_vocabularies(tmp_path_factory.mktemp("vocabularies"))


@pytest.mark.parametrize("name", NAMES)
def test_a_real_vocabulary(folder, name):
    path = folder / f"ggml-vocab-{name}.gguf"
    documents = tokenizer_documents(Settings(read_gguf_file(path).metadata, path))
    tokenizer = Tokenizer(json.dumps(documents["tokenizer.json"]), path)
    padded = tokenizer._backend.get_vocab_size() + 61
    walker = Walker(tokenizer, padded, documents["generation_config.json"]["eos_token_id"])

    for prompt in (CHAT, Prompt(tokenizer.encode("A boat:"), is_chat=False)):
        for text in walker.texts(2, prompt, schema=BOAT):
            jsonschema.validate(json.loads(text), BOAT)
        for regex in ("(?s).{30}", " {0,2}[a-zü]{5} [你🧵]"):
            assert all(re.fullmatch(regex, text) for text in walker.texts(3, prompt, regex=regex))

    natural = json.dumps({"name": "Añasco 港 🙂", "masts": 2}, ensure_ascii=False, indent=2)
    assert walker.admits(natural, schema=BOAT)
