import json

import pytest

import einloom as el
from einloom._formats.sources import open_checkpoint
from einloom._text.stop_tokens import read_stop_tokens
from einloom._text.tokenizer_files import read_special_tokens, read_tokenizer
from tests.support.checkpoints import random_weights, split_weights, write_checkpoint, write_json
from tests.support.tokenizers import EOS, byte_level


def opened(source):
    return open_checkpoint(source, lambda config: ())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no config.json"),
        (["model.safetensors"], "no config.json"),
        (["config.json", "training_args.bin"], "no weights"),
        (["config.json", "pytorch_model.bin"], r"pickle \(pytorch_model.bin\).*save_pretrained"),
        (["model-q4.gguf"], r"GGUF files, such as model-q4.gguf; give the path of one"),
        (["adapter_config.json", "adapter_model.safetensors"], "an adapter"),
    ],
)
def test_a_folder_that_is_no_checkpoint(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(el.CheckpointError, match=message):
        opened(tmp_path)


def test_a_source_that_is_no_folder(tmp_path):
    (tmp_path / "model.safetensors").touch()
    for source, message in [
        (tmp_path / "model.safetensors", "is a file; give the folder"),
        (tmp_path / "model.GGUF", "GGUF"),
        (str(tmp_path / "absent"), "there is no folder"),
        ("./absent", "there is no folder"),
        ("", "empty"),
        ("llama3.2:3b", "ollama show --modelfile llama3.2:3b"),
        ("hf.co/owner/name:Q4_K_M", "give only the id, owner/name, with :TAG"),
        ("https://huggingface.co/owner/name/blob/main/m.gguf", "give only the id, owner/name,"),
    ]:
        with pytest.raises(el.CheckpointError, match=message):
            opened(source)
    with pytest.raises(el.Error, match="string or a path, not NoneType"):
        opened(None)


def test_an_index_is_followed_and_nothing_else_is_read(tmp_path):
    weights = random_weights()
    weight_map = split_weights(write_checkpoint(tmp_path), weights)
    del weight_map["lm_head.weight"]
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": weight_map})
    (tmp_path / "consolidated.safetensors").write_text("never opened")
    stored = opened(tmp_path).map_weights()
    assert stored.keys() == weight_map.keys()
    assert all(stored[name].array().tobytes() == weights[name].tobytes() for name in stored)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"x": "../model.safetensors"}, "outside"),
        ({"x": "..\\model.safetensors"}, "outside"),
        ({"x": "/model.safetensors"}, "outside"),
        ({"x": "C:model.safetensors"}, "outside"),
        ({"x": "pytorch_model.bin"}, "not a .safetensors file"),
        ({"x": "model-9.safetensors"}, "model-9.safetensors, which is missing"),
        ({"x": "model-0.safetensors"}, "places 'x' in model-0.safetensors"),
        ({"x": 1}, "weight_map"),
        (None, "weight_map"),
    ],
)
def test_a_bad_index(tmp_path, weight_map, message):
    split_weights(write_checkpoint(tmp_path), random_weights())
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": weight_map})
    with pytest.raises(el.CheckpointError, match=message):
        opened(tmp_path).map_weights()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_documents_saved_on_windows_are_the_clean_ones(tmp_path, encoding):
    (write_checkpoint(tmp_path) / "chat_template.jinja").write_text("é\n{{ bos_token }}\n", encoding="utf-8")
    clean = opened(tmp_path).documents
    for name, content in clean.items():
        (tmp_path / name).write_text(content.decode(), encoding=encoding, newline="\r\n")
    assert len(clean) == 4 and opened(tmp_path).documents == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a":\n"\xe9"}', r"config.json:2: this is not UTF-8"),
        ("{}".encode("utf-16-le"), "unmarked UTF-16"),
        (b'{"a":' * 65 + b"0" + b"}" * 65, "nested over 64 deep"),
        (b"[" * 1_000_000, "nested over 64 deep"),
    ],
    ids=range(4),
)
def test_an_unreadable_document_is_named(tmp_path, content, message):
    (write_checkpoint(tmp_path) / "config.json").write_bytes(content)
    with pytest.raises(el.CheckpointError, match=message):
        el.models.load(tmp_path)


def test_an_oversized_document_is_refused_unread(tmp_path):
    with (write_checkpoint(tmp_path) / "config.json").open("wb") as file:
        file.truncate(100_000_001)
    with pytest.raises(el.CheckpointError, match="over the limit"):
        opened(tmp_path)


def test_eos_comes_from_the_generation_config_then_the_config_then_the_tokenizer(tmp_path):
    def eos_ids(vocab_size=272):
        checkpoint = opened(tmp_path)
        return read_stop_tokens(
            checkpoint, read_tokenizer(checkpoint), read_special_tokens(checkpoint), vocab_size
        ).of_text

    write_checkpoint(tmp_path, eos_token_id=None)
    assert eos_ids() == {EOS} and eos_ids(vocab_size=EOS) == set()
    write_checkpoint(tmp_path, eos_token_id=0)
    assert eos_ids() == {0}
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [7, 8]})
    assert eos_ids() == {7, 8}
    write_json(tmp_path / "generation_config.json", {"eos_token_id": "</s>"})
    with pytest.raises(el.CheckpointError, match=r"generation_config\.json: eos_token_id must be"):
        eos_ids()


def test_the_tokenizer_ignores_truncation_and_padding_presets(tmp_path):
    def with_presets():
        tokenizer = byte_level()
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=4)
        return tokenizer

    tokenizer = read_tokenizer(opened(write_checkpoint(tmp_path, tokenizer=with_presets)))
    assert [len(tokenizer.encode(text)) for text in ("a", "abcdefg")] == [1, 7]


def test_tokenizer_errors(tmp_path):
    tokenizer = read_tokenizer(opened(write_checkpoint(tmp_path)))
    with pytest.raises(el.DataError, match="not valid Unicode at character 1"):
        tokenizer.encode("a\udcff")
    for call in (lambda: tokenizer.encode(["a"]), lambda: tokenizer.decode([1.5]), lambda: tokenizer.decode([-1])):
        with pytest.raises(el.Error, match="takes"):
            call()
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(el.CheckpointError, match=r"tokenizer\.json is not a valid tokenizer"):
        read_tokenizer(opened(tmp_path))


@pytest.mark.parametrize(
    "stage",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AA=="}},
        {"decoder": {"type": "Strip", "content": "a", "start": 5, "stop": 5}},
        {
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "x", "type_id": 0}}],
                "pair": [],
                "special_tokens": {},
            }
        },
    ],
    ids=lambda stage: next(iter(stage)),
)
def test_a_tokenizer_that_makes_its_library_panic_is_an_ordinary_error(tmp_path, stage):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    write_json(path, json.loads(path.read_bytes()) | stage)
    with pytest.raises(el.Error, match="tokenizer"):
        tokenizer = el.models.load(tmp_path).tokenizer
        tokenizer.decode(tokenizer.encode("aaa"))
