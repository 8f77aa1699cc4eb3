"""A benchmark's module run as a job of some ranks, which keeps its model loaded and measures what it is asked to."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from einloom._distributed.job import job


class Job:
    def __init__(self, module: str, ranks: int, threads: int, *arguments: str) -> None:
        launcher = [str(Path(sys.executable).parent / "mpiexec"), "-n", str(ranks)] if ranks > 1 else []
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-m", module, *arguments],
            env=os.environ | {"EINLOOM_THREADS": str(threads)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, request: str):
        print(request, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def serve(answers: Mapping[str, Callable[[], object]]) -> None:
    """What each of the job's ranks runs."""
    ranks = job()
    while request := ranks.exchange("waits", sys.stdin.readline().strip() if ranks.leads else "")[0]:
        answer = answers[request]()
        if ranks.leads:
            print(json.dumps(answer), flush=True)
