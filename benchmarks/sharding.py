"""Two MPI ranks of one thread each, against one process with two threads, and the cost model of docs/sharding.md."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import einloom as el
from benchmarks.harness import Comparison, interleave, megabytes, prompt, rate, seconds
from einloom._runtime.transports import job

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PREFILLED, DECODED = 512, 32
_WORK = {"decode": DECODED, "prefill": PREFILLED}


class _Server:
    """A job that has the model loaded, and measures what it is asked to."""

    def __init__(self, ranks: int, threads: int) -> None:
        launcher = [str(Path(sys.executable).parent / "mpiexec"), "-n", str(ranks)] if ranks > 1 else []
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-m", "benchmarks.sharding"],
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


def _resident_bytes() -> int:
    """Of the process's own memory and of the checkpoint's file, but not of libraries."""
    total, counts = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, value, *rest = line.split()
        if not key.endswith(":"):
            counts = len(rest) < 4 or rest[3] == "[heap]" or "blobs" in rest[3]
        elif key == "Rss:" and counts:
            total += 1024 * int(value)
    return total


def _all_reduce_seconds(rows: int, embed: int) -> float:
    repeats, x = 64, el.zeros((job().count, rows, embed), names=("shard", "seq", "embed"))
    chain = el.jit(
        lambda x: el.scan(lambda x, _: (x.sum("shard").expand_like(x).transpose(*x.names), None), x, length=repeats)[0],
        shard={"shard": job().count},
    )
    return min(seconds(lambda: chain(x)) for _ in range(5)) / repeats


def _serve() -> None:
    ranks, before = job(), _resident_bytes()
    model = el.models.load(MODEL, shards=ranks.count)

    def generate(length: int, count: int) -> list[int]:
        return model.generate(prompt(length), max_tokens=count, ignore_eos=True).tokens

    answers = {
        "tokens": lambda: generate(16, DECODED),
        "memory": lambda: ranks.exchange("measures", _resident_bytes() - before),
        "decode": lambda: seconds(lambda: generate(1, DECODED)),
        "prefill": lambda: seconds(lambda: generate(PREFILLED, 1)),
        "all-reduce": lambda: [_all_reduce_seconds(rows, model.config.hidden_size) for rows in (1, PREFILLED)],
        "layers": lambda: model.config.num_hidden_layers,
    }
    while request := ranks.exchange("waits", sys.stdin.readline().strip() if ranks.leads else "")[0]:
        answer = answers[request]()
        if ranks.leads:
            print(json.dumps(answer), flush=True)


def compare() -> Iterator[Comparison]:
    whole = _Server(ranks=1, threads=2)
    wanted = whole.ask("tokens")
    split, alone = _Server(ranks=2, threads=1), _Server(ranks=1, threads=1)
    assert split.ask("tokens") == alone.ask("tokens") == wanted, "the shards disagree on the tokens"
    weights = el.parallel.Plan.for_model(MODEL, 1).weights[0]
    memory = [max(split.ask("memory"))], [0.6 * weights]
    yield Comparison(
        "memory that a rank gains by loading and running", "0.6 of the weights", *memory, megabytes, goal=1
    )

    largest_share = max(el.parallel.Plan.for_model(MODEL, 2).weights) / weights
    collectives = dict(zip(_WORK, np.array(split.ask("all-reduce")) * (2 * split.ask("layers") + 1)))
    for work, tokens in _WORK.items():
        show = rate(tokens, "tok/s")
        timings = interleave(lambda work=work: split.ask(work), lambda work=work: whole.ask(work), rounds=7)
        yield Comparison(f"{work} on 2 ranks", "1 process", *timings, show, goal=0.85)
        measured, single = interleave(lambda work=work: split.ask(work), lambda work=work: alone.ask(work), rounds=3)
        passes = DECODED if work == "decode" else 1
        predicted = [largest_share * time + passes * collectives[work] for time in single]
        each = collectives[work] / (2 * split.ask("layers") + 1)
        yield Comparison(
            f"the same, at {each * 1e6:,.0f} µs an all-reduce", "cost model", measured, predicted, show, None
        )
    for server in (whole, split, alone):
        server.close()


if __name__ == "__main__":
    _serve()
