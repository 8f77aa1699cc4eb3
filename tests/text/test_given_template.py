"""A user's chat template takes the place of all others, and stays with whatever is written."""

import json

import pytest

import einloom as el
from tests.support.chats import ASK, CHAT, REPLY, TOOLS, write_chat_model
from tests.support.commands import succeed
from tests.support.gguf_files import metadata_of, tiny_gguf

GIVEN = "Señor: " + CHAT
NAMED = [{"name": "default", "template": CHAT}, {"name": "tool_use", "template": "{{ tools }}"}]


def sources_of(model):
    return model._prompts.chat_template.source, model._prompts.chat_template.tool_source


@pytest.mark.parametrize("in_files", [False, True])
def test_a_saved_folder_has_it_and_no_other(tmp_path, in_files):
    folder = write_chat_model(tmp_path / "base", NAMED)
    if in_files:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
        (folder / "chat_template.jinja").write_text(CHAT)
    model = el.models.load(folder, chat_template=GIVEN)
    assert model.tokenizer.decode(model.encode_prompt([ASK], TOOLS)).startswith("Señor: ")
    for target in (tmp_path / "saved", folder):
        model.save(target)
        assert sources_of(el.models.load(target)) == (GIVEN, "")
        assert "chat_template" not in json.loads((target / "tokenizer_config.json").read_text())


def test_a_saved_gguf_file_has_it_and_no_other(tmp_path):
    source = tiny_gguf(tmp_path / "a.gguf", finish=lambda writer: writer.add_chat_template(NAMED))
    assert sources_of(el.models.load(source))[1]
    el.models.load(source, chat_template=GIVEN).save(tmp_path / "b.gguf")
    templates = {key: value for key, value in metadata_of(tmp_path / "b.gguf").items() if "chat_template" in key}
    assert templates == {"tokenizer.chat_template": GIVEN}


def test_an_adapter_keeps_it_until_another_is_given(tmp_path):
    folder, data, out = write_chat_model(tmp_path / "base", NAMED), tmp_path / "d.jsonl", tmp_path / "out"
    data.write_text(json.dumps({"messages": [ASK, REPLY]}))
    (tmp_path / "mine.jinja").write_text(GIVEN, encoding="utf-16")
    succeed("finetune", folder, "--data", data, "--out", out, "--steps", 1, "--chat-template", tmp_path / "mine.jinja")
    assert sources_of(el.models.load(folder, adapter=out)) == (GIVEN, "")
    assert sources_of(el.models.load(folder, adapter=out, chat_template=CHAT)) == (CHAT, "")
    assert sources_of(el.models.load(folder, chat_template=CHAT).with_adapter(out)) == (CHAT, "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"{{ a }}", "not bytes"),
        (" \n", "is empty"),
        ("templates/mine.jinja", "names a file"),
        ("a\n{% for m in messages %}", "line 2: Unexpected end"),
        ("{{ a | nonesuch }}", "nonesuch"),
        ("{{ '\ud800' }}", "not valid Unicode"),
    ],
)
def test_a_bad_one_is_refused_at_once(tmp_path, text, cause):
    with pytest.raises(el.Error, match=f"chat_template .*{cause}"):
        el.models.load(write_chat_model(tmp_path), chat_template=text)
