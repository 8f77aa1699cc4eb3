from datetime import datetime
from pathlib import Path

import pytest

import einloom as el
from einloom._checkpoints.chat_template import ChatTemplate, read_chat_template
from einloom._checkpoints.sources import open_checkpoint
from tests.support.checkpoints import write_checkpoint, write_json

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
EVERY_FEATURE = """{{ bos_token }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if seen.count == 2 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}[{{ message['content'] | trim }}]{% endgeneration %}
    {% else %}
        {{- message | tojson }}{{ message | tojson(indent=1) }}
    {% endif %}
{% endfor %}
{{ tools is none }} {{ unheard_of is defined }} {{ add_generation_prompt }}
"""


def render(source, messages=MESSAGES):
    return ChatTemplate(source, {"bos_token": "<s>"}, "the test").render(messages)


def template_of(folder):
    return read_chat_template(open_checkpoint(folder, lambda config: ()))


def test_renders_as_transformers_does(tmp_path):
    transformers = pytest.importorskip("transformers")
    write_checkpoint(tmp_path, template=EVERY_FEATURE)
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = peer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert "[b]" in expected and template_of(tmp_path).render(MESSAGES) == expected


def test_strftime_now():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_where_the_template_comes_from(tmp_path):
    assert template_of(write_checkpoint(tmp_path, template=None)) is None
    write_checkpoint(tmp_path, template=[{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}])
    assert template_of(tmp_path).render(MESSAGES) == "b"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffile\r\n{{ pad_token }}")
    write_json(tmp_path / "special_tokens_map.json", {"pad_token": {"content": "<pad>"}})
    assert template_of(tmp_path).render(MESSAGES) == "file\n<pad>"


def test_raise_exception_blames_the_messages():
    with pytest.raises(el.DataError, match="refuses these messages: Roles must alternate"):
        render("{{ raise_exception('Roles must alternate') }}")


@pytest.mark.parametrize(
    "source",
    [
        "{% if %}",
        "{{ 1 / 0 }}",
        "{{ messages.__class__.__name__ }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ range(10 ** 9) | list }}",
        " " * 1_000_001,
    ],
    ids=lambda source: source[:30],
)
def test_a_template_that_is_broken_or_oversteps_is_refused(source):
    with pytest.raises(el.CheckpointError, match="the chat template in the test"):
        render(source)


def test_endless_output_is_cut_short():
    with pytest.raises(el.DataError, match="wrote over"):
        render("{% for i in range(100000) %}{{ messages[0].content * 100000 }}{% endfor %}")


@pytest.mark.parametrize(
    "message", ["hello", {"content": "a"}, {"role": "user"}, {"role": "user", "content": "a", "file": Path("a")}]
)
def test_a_bad_message_is_named(message):
    with pytest.raises(el.DataError, match="message 1 "):
        render("", [MESSAGES[0], message])
