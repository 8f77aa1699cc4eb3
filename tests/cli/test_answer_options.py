"""The options of an answer, which `generate` and `chat` share."""

import json
import re

import pytest

from tests.support.commands import refusal, run
from tests.support.models import tiny_folder, tiny_model
from tests.support.tokenizers import EOS

HELLO = [{"role": "user", "content": "hello"}]
SAMPLED = {"temperature": 3.0, "seed": 1}
both_commands = pytest.mark.parametrize("command", ["generate", "chat"])


def answer(command, *flags, question="hello"):
    done = run(command, tiny_folder(), "--max-tokens", 40, *flags, stdin=question)
    assert done.exit_code == 0, done.stderr
    return done.stdout_bytes.decode().removesuffix("\n")


def as_flags(options):
    for name, value in options.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield json.dumps(value)


@both_commands
@pytest.mark.parametrize(
    ("option", "others"),
    [
        ({"min_p": 0.5}, SAMPLED),
        ({"repetition_penalty": 5.0}, {}),
        ({"presence_penalty": -5.0}, {}),
        ({"frequency_penalty": -5.0}, {}),
        ({"logit_bias": {"70": 50}}, {}),
        ({"ignore_eos": True}, {"logit_bias": {str(EOS): 50}, "presence_penalty": 100}),
    ],
    ids=lambda options: next(iter(options), ""),
)
def test_a_flag_does_what_the_argument_of_its_name_does(command, option, others):
    expected, without = (tiny_model().generate(HELLO, 40, **others, **given).text for given in (option, {}))
    assert answer(command, *as_flags(others | option)) == expected != without


@both_commands
def test_an_answer_conforms_to_a_schema_or_a_regex(command, tmp_path):
    schema = {"type": "array", "items": {"enum": ["é"]}, "minItems": 1, "maxItems": 1}
    (tmp_path / "schema.json").write_text(json.dumps(schema, ensure_ascii=False), encoding="utf-16")
    assert json.loads(answer(command, "--schema", tmp_path / "schema.json")) == ["é"]
    assert re.fullmatch("[0-9]{5}", answer(command, "--regex", "[0-9]{5}"))


@both_commands
def test_the_first_stop_string_to_appear_ends_the_answer(command):
    assert answer(command, "--regex", "abcdef", "--stop", "e", "--stop", "cd", "--stop", "f") == "ab"


@both_commands
def test_the_template_gets_the_system_message_and_its_arguments(command, tmp_path):
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ last }}")
    flags = "--chat-template", tmp_path / "plain.jinja", "--system", "Hush.", "--template-args", '{"last": "so"}'
    assert answer(command, *flags) == tiny_model().generate("system Hush. user hello so", 40).text


@both_commands
def test_a_special_token_stays_text_unless_it_is_allowed(command):
    chat = [{"role": "user", "content": "a</s>"}]
    as_text, as_token = (tiny_model().generate(chat, 40, allow_special=allowed).text for allowed in (False, True))
    assert answer(command, question="a</s>") == as_text != as_token
    assert answer(command, "--allow-special", question="a</s>") == as_token


@both_commands
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--schema", "absent.json"], "cannot read absent.json"),
        (["--schema", '{"type": "object"}'], "name of a file"),
        (["--schema", "broken.json"], r"broken.json is not valid JSON \(.* line 2"),
        (["--schema", "list.json"], "list.json must be a JSON object"),
        (["--schema", "set.json"], "cannot be enforced.*uniqueItems"),
        (["--schema", "set.json", "--regex", "a"], "not both"),
        (["--regex", "(a"], "the regex cannot be enforced"),
        (["--stop", ""], "stop must be a non-empty"),
        (["--min-p", 2], "min_p must be from 0 to 1"),
        (["--template-args", "{thinking: no}"], "--template-args.*not valid JSON"),
        (["--template-args", '{"messages": []}'], "messages cannot be a template argument"),
        (["--logit-bias", '{"yes": 1}'], "logit_bias must be"),
    ],
)
def test_a_bad_value_is_refused_before_the_model_loads(command, flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.json").write_text('{\n"type": object}')
    (tmp_path / "list.json").write_text("[]")
    (tmp_path / "set.json").write_text('{"type": "array", "uniqueItems": true}')
    assert re.search(cause, refusal(command, tmp_path, *flags))


@pytest.mark.parametrize("flags", [["--system", "Hush."], ["--template-args", '{"a": 1}']])
def test_raw_refuses_what_only_a_template_could_use(flags, tmp_path):
    assert "--raw leaves out" in refusal("generate", tmp_path, "hello", "--raw", *flags)
