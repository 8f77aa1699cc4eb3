"""The last einloom that decoded in a plain loop, taken from git, as a peer that shows what the engine costs.

Run as a script, this is that peer's process: it times `generate` on each line of JSON that it reads.
"""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_COMMIT = "b435f88"

TimedGenerate = Callable[[list[int], int], float]


@contextmanager
def running(model: Path) -> Iterator[TimedGenerate]:
    source = subprocess.run(["git", "archive", _COMMIT, "src"], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)
    source.check_returncode()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(source.stdout)) as archive:
        archive.extractall(folder, filter="data")
        command, environment = (
            [sys.executable, "-P", __file__, str(model)],
            os.environ | {"PYTHONPATH": f"{folder}/src"},
        )
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:

            def timed(ids: list[int], count: int) -> float:
                print(json.dumps([ids, count]), file=peer.stdin, flush=True)
                return float(peer.stdout.readline())

            yield timed


def _serve(path: str) -> None:
    import einloom as el

    model = el.models.load(path)
    assert not hasattr(model, "score"), "this is today's einloom, not the earlier one"
    for line in sys.stdin:
        start = time.perf_counter()
        model.generate(*json.loads(line), ignore_eos=True)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
