"""`chat` in a real terminal."""

import os
import stat

import pytest

from tests.cli.processes import posix_only, read_until
from tests.support.models import tiny_folder, tiny_model

pytestmark = posix_only

ENTER, ALT_ENTER, UP, LEFT, CTRL_C, CTRL_D = "\r", "\x1b\r", "\x1b[A", "\x1b[D", "\x03", "\x04"
NEW_PROMPT = b"\x1b[?2004h"  # asks the terminal to bracket what is pasted
LETTERS = "[a-z]{12}"
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def chat(start, terminal):
    """Types each entry at a prompt of its own. Gives the exit status, the lines on stdout, and what the screen got."""
    ours, theirs = terminal

    def hold(entries, *flags):
        flags = "--regex", LETTERS, "--system", SYSTEM["content"], *flags
        process, screen = start("chat", tiny_folder(), *flags, stdin=theirs, stderr=theirs), b""
        for entry in entries:
            screen += read_until(ours, NEW_PROMPT)
            os.write(ours, entry.encode())
        answers = process.communicate(timeout=120)[0].decode().splitlines()
        return process.returncode, answers, screen.decode()

    return hold


def answers_to(*questions):
    messages, answers = [SYSTEM], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        answers.append(tiny_model().generate(messages, regex=LETTERS).text)
        messages.append({"role": "assistant", "content": answers[-1]})
    return answers


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


def test_editing_history_pasting_and_commands(chat):
    entries = [
        f"oé{LEFT}n{ENTER}",
        UP + "!" + ENTER,
        pasted("/clear\n\tb\n") + "c" + ENTER,
        "/help" + ENTER,
        "/clear" + ENTER,
        "never sent" + CTRL_C,
        f"d{ALT_ENTER}e{ENTER}",
        "//help" + ENTER,
        "/etc/hosts" + ENTER,
        CTRL_D,
    ]
    status, answers, screen = chat(entries)
    assert answers == answers_to("oné", "oné!", "/clear\n\tb\nc") + answers_to("d\ne", "/help", "/etc/hosts")
    assert status == 0 and "Alt-Enter" in screen and "starts afresh" in screen


def test_a_history_file_is_private_and_serves_the_next_chat(chat, tmp_path, monkeypatch):
    history = tmp_path / "history"
    assert chat(["a" + ENTER, f"b{ALT_ENTER}c{ENTER}", CTRL_C], "--history", history)[0] == 130
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    monkeypatch.setenv("EINLOOM_HISTORY", str(history))
    assert chat([UP + ENTER, "/exit" + ENTER])[:2] == (0, answers_to("b\nc"))


def test_a_history_that_cannot_be_kept_is_refused_before_the_model_loads(start, terminal, tmp_path):
    process = start("chat", tmp_path, "--history", tmp_path, stdin=terminal[1])
    assert b"cannot keep the history" in process.communicate()[1] and process.returncode == 2


def test_a_chat_goes_on_with_both_outputs_redirected(start, terminal):
    ours, theirs = terminal
    process = start("chat", tiny_folder(), "--regex", LETTERS, "--system", SYSTEM["content"], stdin=theirs)
    os.write(ours, f"a{ENTER}{CTRL_D}".encode())
    out, err = process.communicate(timeout=120)
    assert out.decode().splitlines() == answers_to("a") and b"> " in err and b"\x1b" not in err
