"""What only a real process shows: exit codes, signals, pipes and terminals."""

import os
import select
import signal
import subprocess
import sys

import pytest

from tests.support.checkpoints import reciting_weights, write_checkpoint
from tests.support.tokenizers import EOS, byte_level

COMMAND = [sys.executable, "-m", "einloom"]
WITH_ESCAPES = "a\x1b[2Jé"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def ids(text):
    return byte_level().encode(text).ids


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """After "Q" it writes WITH_ESCAPES and ends; after ":", which ends a chat prompt, it writes "xy" for ever."""
    weights = reciting_weights([*ids("Q" + WITH_ESCAPES), EOS], ids(":xyx"))
    return write_checkpoint(tmp_path_factory.mktemp("reciter"), weights, max_position_embeddings=100_000)


@pytest.fixture
def start():
    processes = []

    def popen(*arguments, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        processes.append(subprocess.Popen([*COMMAND, *map(str, arguments)], **streams))
        return processes[-1]

    yield popen
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def terminal():
    ours, theirs = os.openpty()
    yield ours, theirs
    os.close(ours)
    os.close(theirs)


def read_until(descriptor, ending):
    seen = b""
    while ending not in seen:
        assert select.select([descriptor], [], [], 120)[0], f"no {ending} in {seen[-200:]}"
        seen += os.read(descriptor, 4096)
    return seen


def test_a_missing_checkpoint_exits_with_2(start, tmp_path):
    process = start("generate", tmp_path, "hello")
    out, err = process.communicate()
    assert (process.returncode, out, err.count(b"\n")) == (2, b"", 1) and b"config.json" in err


def test_help_imports_no_model_code():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and all(name in done.stdout for name in ("generate", "chat", "info"))
    assert not any(name in done.stderr for name in ("tokenizers", "jinja2", "huggingface_hub", "einloom.models"))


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
