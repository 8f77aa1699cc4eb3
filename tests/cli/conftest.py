import os
import subprocess

import pytest

from tests.cli.processes import COMMAND, WITH_ESCAPES, ids
from tests.support.checkpoints import reciting_weights, write_checkpoint
from tests.support.tokenizers import EOS


@pytest.fixture(scope="session")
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
def terminal(monkeypatch):
    """The two ends of a terminal: the user's, and the command's."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("EINLOOM_HISTORY", raising=False)
    ours, theirs = os.openpty()
    yield ours, theirs
    os.close(ours)
    os.close(theirs)
