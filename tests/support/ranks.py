"""Starting MPI jobs with the mpiexec that is installed beside this Python."""

import subprocess
import sys
import textwrap
from pathlib import Path

MPIEXEC = str(Path(sys.executable).parent / "mpiexec")
_PRELUDE = "import os, sys, time\nimport numpy as np\nimport einloom as el\nrank = el.parallel.rank()\n"


def script(body):
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(body)]


def command(*arguments):
    return [sys.executable, "-m", "einloom", *map(str, arguments)]


def job(*programs):
    """The command line of a job with a rank for each program."""
    return [MPIEXEC, *[word for program in programs for word in (":", "-n", "1", *program)][1:]]


def launch(*programs, stdin="", timeout=240, **options):
    """A job that hangs fails the test, and is ended."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(job(*programs), text=True, cwd=Path(__file__).parents[2], **pipes, **options) as process:
        try:
            output = process.communicate(stdin, timeout)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def succeed(*programs, **options):
    done = launch(*programs, **options)
    assert done.returncode == 0, done.stderr + done.stdout
    return done
