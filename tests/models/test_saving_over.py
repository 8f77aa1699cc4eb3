"""Saving leaves nothing of another model in force, and loses nothing else."""

import json
import os

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from tests.support.adapters import files_in, write_files, write_lora
from tests.support.checkpoints import random_ids, random_weights, split_weights, write_checkpoint
from tests.support.models import tiny_folder, tiny_model

IDS = [random_ids(6)]
CHAT = [{"role": "user", "content": "hi"}]
SAVED = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
OF_ANOTHER_MODEL = {
    "chat_template.jinja": "An older template.",
    "additional_chat_templates/tool_use.jinja": "Older tools.",
    "additional_chat_templates/rag.jinja": "Older documents.",
    "generation_config.json": {"eos_token_id": 70},
    "special_tokens_map.json": {"eos_token": "<unk>"},
    "added_tokens.json": {"<old>": 270},
    "tokenizer.json": {},
    "tokenizer.model": "pieces",
    "vocab.json": {},
    "merges.txt": "a b",
    "preprocessor_config.json": {},
    "processor_config.json": {},
    "modules.json": [],
    "1_Pooling/config.json": {},
    "sentence_bert_config.json": {},
    "config_sentence_transformers.json": {},
}
OF_THE_USER = {
    "README.md": "Notes.",
    "embeddings.safetensors": "Vectors.",
    "additional_chat_templates/notes.txt": "More notes.",
    "earlier/chat_template.jinja": "A copy.",
}


def test_nothing_is_left_of_another_model_or_adapter(tmp_path):
    split_weights(write_checkpoint(tmp_path), random_weights(seed=1))
    write_lora(tmp_path, OF_ANOTHER_MODEL | OF_THE_USER)
    with pytest.warns(UserWarning, match="was moved"):
        tiny_model().save(tmp_path)
    assert files_in(tmp_path) - {f"replaced-adapter/{name}" for name in files_in(tmp_path / "replaced-adapter")} == (
        SAVED | set(OF_THE_USER)
    )
    assert not (tmp_path / "1_Pooling").exists()
    assert el.models.load(tmp_path).generate(CHAT, 8) == tiny_model().generate(CHAT, 8)


def test_a_model_without_a_tokenizer_does_not_inherit_one(tmp_path):
    bare = el.models.load(write_checkpoint(tmp_path / "bare", tokenizer=None))
    used = write_files(write_checkpoint(tmp_path / "used", tokenizer=None), {"vocab.txt": "a"})
    bare.save(used)
    assert files_in(used) == {"config.json", "model.safetensors"}
    bare.save(write_checkpoint(used))
    assert el.models.load(used).tokenizer is None


def test_a_vocabulary_is_the_users_where_there_is_no_model(tmp_path):
    write_files(tmp_path, {"vocab.txt": "Words to learn."})
    for _ in range(2):
        tiny_model().save(tmp_path)
        assert files_in(tmp_path) == SAVED | {"vocab.txt"}


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_models_own_folder_keeps_all_but_the_old_weights(tmp_path, has_tokenizer):
    split_weights(write_checkpoint(tmp_path), random_weights())
    if not has_tokenizer:
        (tmp_path / "tokenizer.json").unlink()
    own = {"tokenizer.model": "pieces", "additional_chat_templates/rag.jinja": "Documents.", "2_Dense/config.json": {}}
    write_lora(tmp_path, own | OF_THE_USER)
    before, model = files_in(tmp_path), el.models.load(tmp_path)
    model.save(tmp_path / "earlier" / "..")
    old_weights = {"model-0.safetensors", "model-1.safetensors", "model.safetensors.index.json"}
    assert files_in(tmp_path) == (before - old_weights) | {"model.safetensors"}
    for same in (model, el.models.load(tmp_path)):
        assert_array_equal(same.logits(IDS), tiny_model().logits(IDS))


def test_an_adapter_that_is_folded_in_is_neither_applied_twice_nor_lost(tmp_path):
    for aside in ("replaced-adapter", "replaced-adapter-2"):
        model = el.models.load(tiny_folder(), adapter=write_lora(tmp_path, {"chat_template.jinja": "Aye."}))
        with pytest.warns(UserWarning, match=f"moved to .*{aside},"):
            model.save(tmp_path)
        assert not any(name.startswith("adapter") for name in files_in(tmp_path))
        assert el.models.load(tiny_folder(), adapter=tmp_path / aside).generate("Hi", 8) == model.generate("Hi", 8)
        assert (tmp_path / aside / "chat_template.jinja").read_text() == "Aye."
    assert_allclose(el.models.load(tmp_path).logits(IDS), model.logits(IDS), atol=1e-4)


@pytest.mark.parametrize("part", ["model.safetensors", "../outside/w.safetensors", "link/w.safetensors", "README.md"])
def test_an_index_cannot_have_other_files_removed(tmp_path, part):
    outside = write_files(tmp_path / "outside", {"w.safetensors": "Weights.", "tool_use.jinja": "Tools."})
    used = write_files(tmp_path / "used", {"model.safetensors.index.json": {"weight_map": {"w": part}}, **OF_THE_USER})
    if os.name != "nt":
        (used / "link").symlink_to(outside)
    tiny_model().save(used)
    assert files_in(used) == SAVED | set(OF_THE_USER)
    assert files_in(outside) == {"w.safetensors", "tool_use.jinja"}


@pytest.mark.skipif(os.name == "nt", reason="making a link needs privileges")
def test_only_the_link_to_shared_templates_is_removed(tmp_path):
    shared = write_files(tmp_path / "shared", {"tool_use.jinja": "Tools.", "rag.jinja": "Documents."})
    (write_checkpoint(tmp_path / "used") / "additional_chat_templates").symlink_to(shared)
    tiny_model().save(tmp_path / "used")
    assert set(os.listdir(tmp_path / "used")) == SAVED
    assert files_in(shared) == {"tool_use.jinja", "rag.jinja"}


def test_nothing_is_removed_if_the_weights_cannot_be_written(tmp_path):
    write_files(tmp_path, OF_ANOTHER_MODEL | {"model.safetensors/in the way": ""})
    before = files_in(tmp_path)
    with pytest.raises(el.CheckpointError, match="cannot write"):
        tiny_model().save(tmp_path)
    assert files_in(tmp_path) == before


def test_nothing_is_left_of_another_adapter(tmp_path):
    model = el.models.load(tiny_folder(), adapter=write_lora(tmp_path / "new", {"generation_config.json": {}}))
    used = write_lora(tmp_path / "used", OF_ANOTHER_MODEL | OF_THE_USER)
    model._adapter.save(used, model._params)
    assert files_in(used) == files_in(tmp_path / "new") | set(OF_THE_USER)
    assert json.loads((used / "generation_config.json").read_text()) == {}
