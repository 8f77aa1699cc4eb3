"""What only a real process shows: exit codes, signals, pipes and terminals."""

import os
import signal
import subprocess
import sys

from tests.cli.processes import COMMAND, posix_only, read_until


def test_a_missing_checkpoint_exits_with_2(start, tmp_path):
    process = start("generate", tmp_path, "hello")
    out, err = process.communicate()
    assert (process.returncode, out, err.count(b"\n")) == (2, b"", 1) and b"config.json" in err


def test_help_imports_no_model_code():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and all(name in done.stdout for name in ("generate", "chat", "info"))
    large = "tokenizers", "jinja2", "huggingface_hub", "prompt_toolkit", "einloom.models"
    assert not any(name in done.stderr for name in large)


def test_a_pipe_gets_the_text_unfiltered_as_far_as_its_encoding_goes(start, reciter):
    process = start("generate", reciter, "Q", "--raw", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    out, err = process.communicate()
    assert (process.returncode, out.strip()) == (0, b"a\x1b[2J?") and b"cut" not in err


def test_chat_reads_utf16_through_a_pipe(start, reciter):
    process = start("chat", reciter, "--max-tokens", 2, stdin=subprocess.PIPE)
    assert process.communicate("a\r\nb\r\n".encode("utf-16"))[0].split() == [b"xy", b"xy"]


@posix_only
def test_a_terminal_gets_no_control_sequence(start, reciter, terminal):
    process = start("generate", reciter, "Q", "--raw", stdout=terminal[1], env=os.environ | {"PYTHONUTF8": "1"})
    assert read_until(terminal[0], b"\n").decode() == "aé\r\n" and process.wait() == 0


@posix_only
def test_a_closed_pipe_ends_the_command_quietly(start, reciter):
    process = start("generate", reciter, "go", "--max-tokens", 90_000)
    assert process.stdout.read(4) == b"xyxy"
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)


@posix_only
def test_ctrl_c_ends_generate_quietly(start, reciter):
    process = start("generate", reciter, "go", "--max-tokens", 90_000)
    assert process.stdout.read(4) == b"xyxy"
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)


@posix_only
def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(start, reciter, terminal):
    ours, theirs = terminal
    process = start("chat", reciter, "--max-tokens", 90_000, stdin=theirs, stdout=theirs, stderr=theirs)
    read_until(ours, b"> ")
    for _ in range(2):
        os.write(ours, b"go\n")
        read_until(ours, b"xyxy")
        process.send_signal(signal.SIGINT)
        assert b"The answer was stopped" in read_until(ours, b"> ")
    os.write(ours, b"\x04")
    assert process.wait(timeout=60) == 0


@posix_only
def test_generate_does_not_wait_for_a_terminal_unless_told_to(start, reciter, terminal):
    ours, theirs = terminal
    process = start("generate", reciter, stdin=theirs)
    assert b"give a PROMPT" in process.communicate()[1] and process.returncode == 2
    process = start("generate", reciter, "-", "--max-tokens", 2, stdin=theirs)
    read_until(process.stderr.fileno(), b"Ctrl-D")
    os.write(ours, b"one\ntwo\n\x04")
    assert process.communicate()[0] == b"xy\n"
