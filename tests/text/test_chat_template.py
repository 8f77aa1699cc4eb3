import os
import signal
import sys
import threading
from datetime import datetime
from pathlib import Path

import pytest

import einloom as el
from einloom._formats.sources import open_checkpoint
from einloom._text import sandbox
from einloom._text.chat_template import ChatTemplate, read_chat_template
from einloom._text.messages import Chat, read_chat
from tests.support.checkpoints import write_checkpoint, write_json

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]


def render(source, messages=MESSAGES):
    return ChatTemplate(source, {"bos_token": "<s>"}, "the test").render(read_chat(messages))


def template_of(folder):
    return read_chat_template(open_checkpoint(folder, lambda config: ()))


def test_strftime_now():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_where_the_template_comes_from(tmp_path):
    assert template_of(write_checkpoint(tmp_path, template=None)) is None
    write_checkpoint(tmp_path, template=[{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}])
    assert template_of(tmp_path).render(Chat(MESSAGES)) == "b"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffile\r\n{{ pad_token }}")
    write_json(tmp_path / "special_tokens_map.json", {"pad_token": {"content": "<pad>"}})
    assert template_of(tmp_path).render(Chat(MESSAGES)) == "file\n<pad>"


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
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 99) }}",
        "{{ 'x'.center(10 ** 13) | length }}",
        "{{" + "(" * 5000 + "1" + ")" * 5000 + "}}",
    ],
    ids=lambda source: source[:30],
)
def test_a_template_that_is_broken_or_oversteps_is_refused(source):
    with pytest.raises(el.CheckpointError, match="the chat template in the test"):
        render(source)
    assert render("{{ messages | length }}") == "3"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_template_cannot_take_the_memory():
    with pytest.raises(el.CheckpointError, match="MemoryError"):
        render("{{ (bos_token * 400000000) | length }}")


def test_an_interrupted_template_does_not_answer_for_the_next():
    render("")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        render("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}")
    assert render("next") == "next"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_parent_render_side_by_side():
    render("")
    child = os.fork()
    try:
        right = all(render(f"{child} {number}") == f"{child} {number}" for number in range(200))
        if not child:
            os._exit(not right)
    finally:
        if not child:
            os._exit(2)
    assert right and os.waitpid(child, 0)[1] == 0


def test_without_a_python_to_start_it_renders_with_a_warning(monkeypatch):
    sandbox._helper.stop()
    monkeypatch.setattr(sys, "executable", "")
    with pytest.warns(UserWarning, match="no limit"):
        assert render("{{ bos_token }}") == "<s>"


def test_endless_output_is_cut_short():
    with pytest.raises(el.DataError, match="wrote over"):
        render("{% for i in range(100000) %}{{ messages[0].content * 100000 }}{% endfor %}")


@pytest.mark.parametrize(
    "message", ["hello", {"content": "a"}, {"role": "user"}, {"role": "user", "content": "a", "file": Path("a")}]
)
def test_a_bad_message_is_named(message):
    with pytest.raises(el.DataError, match="message 1 "):
        render("", [MESSAGES[0], message])
