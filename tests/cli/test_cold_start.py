"""A start that has kernels to compile says so, and a later one does not."""

import os
import subprocess

import pytest

from einloom._terminal import progress
from tests.cli.processes import COMMAND, posix_only, read_until
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(autouse=True)
def shown_as_by_default(monkeypatch):
    monkeypatch.delenv("EINLOOM_SHOW_COMPILING")


@posix_only
def test_a_terminal_counts_the_kernels_and_is_left_clean(tmp_path):
    import pty

    command = [*COMMAND, "generate", write_checkpoint(tmp_path), "Hi", "--max-tokens", "1"]
    shown = []
    for _ in range(2):
        ours, theirs = pty.openpty()
        environment = os.environ | {"EINLOOM_CACHE": str(tmp_path / "cache")}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=theirs):
            shown.append(read_until(ours, b"prompt: "))
        os.close(ours)
        os.close(theirs)
    *counts, erased, after = shown[0].split(b"\n")[0].strip(b"\r").split(b"\r")
    assert len(counts) > 10 and all(f"only this once: {done}/".encode() in line for done, line in enumerate(counts))
    assert not erased.strip() and b"Compiling" not in after + shown[1]


def test_elsewhere_there_is_a_line_only_if_there_is_a_wait(monkeypatch, capsys):
    for seconds, expected in [(3600, ""), (0, "Compiling kernels for this CPU, only this once: 1/3\n")]:
        monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LINE", seconds)
        with progress.compiling_bar(3) as advance:
            for done in (1, 2, 3):
                advance(done)
        assert capsys.readouterr().err == expected


def test_a_variable_hides_it_however_long_the_wait(monkeypatch, capsys):
    monkeypatch.setenv("EINLOOM_SHOW_COMPILING", "0")
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LINE", 0)
    with progress.compiling_bar(3) as advance:
        advance(1)
    assert capsys.readouterr().err == ""
