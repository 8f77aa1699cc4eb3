"""Two MPI ranks of one thread each, against one process with two threads, and the cost model of docs/sharding.md."""

import statistics
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

import einloom as el
from benchmarks.harness import LARGER_MODEL, Comparison, interleave, megabytes, new_prompt, prompt, rate, seconds
from benchmarks.jobs import Job, serve
from einloom._distributed.job import job

PREFILLED, DECODED = 512, 32


def _resident_weight_bytes(model) -> int:
    """What is resident of the checkpoint's file, and of every mapping that holds a weight or a part of one."""
    storages = [weight._value.stored() for weight in model.params.values()]
    storages += [part for storage in storages if storage.parts for part in storage.parts[1]]
    addresses, total, holds_weights = np.array([storage.backing().ctypes.data for storage in storages]), 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, value = line.split()[:2]
        if not key.endswith(":"):
            start, stop = (int(end, 16) for end in key.split("-"))
            holds_weights = ((start <= addresses) & (addresses < stop)).any()
        elif key == "Rss:" and holds_weights:
            total += 1024 * int(value)
    return total


def _typical_seconds(function, *arguments) -> float:
    compiled = el.jit(function, shard={"shard": job().count})
    return statistics.median([seconds(lambda: compiled(*arguments)) for _ in range(8)][1:])


class _Rates:
    """The cost model's inputs, from programs that have nothing to do with the model. All ranks work at once."""

    def __init__(self) -> None:
        def weight(outputs: int) -> el.Tensor:
            return el.tensor(np.ones((job().count * outputs, 1024), "bfloat16"), ("shard", "embed"))

        self._streamed, self._multiplied = weight(128 << 10), weight(8 << 10)

    def product_seconds(self, rows: int, weight: el.Tensor) -> float:
        x = el.tensor(np.ones((rows, 1024), np.float32), ("seq", "embed"))
        return _typical_seconds(lambda x, weight: el.contract(x, weight, "embed"), x, weight)

    def all_reduce_seconds(self, rows: int, embed: int) -> float:
        def chain(x):
            return el.scan(lambda x, _: (x.sum("shard").expand_like(x).transpose(*x.names), None), x, length=64)[0]

        return _typical_seconds(chain, el.zeros((job().count, rows, embed), names=("shard", "seq", "embed"))) / 64

    def predict(self, config, rows: int) -> dict[str, float]:
        """Seconds for one pass over `rows` tokens."""
        plan, count = el.parallel.Plan.for_model(LARGER_MODEL, job().count), job().count
        bandwidth = 2 * self._streamed.size / count / self.product_seconds(1, self._streamed)
        flops = 2 * PREFILLED * self._multiplied.size / count / self.product_seconds(PREFILLED, self._multiplied)
        collective, held = self.all_reduce_seconds(rows, config.hidden_size), max(plan.weights)
        in_blocks = held / 2 - config.vocab_size * config.hidden_size / count
        total = max(held / bandwidth, 2 * rows * in_blocks / flops) + (2 * config.num_hidden_layers + 1) * collective
        return {"seconds": total, "bandwidth": bandwidth, "flops": flops, "collective": collective}


def _serve() -> None:
    ranks, rates = job(), cache(_Rates)
    model = el.models.load(LARGER_MODEL, shards=ranks.count, speculate=False)

    def generate(ids: list[int], count: int) -> list[int]:
        return model.generate(ids, max_tokens=count, ignore_eos=True).tokens

    answers = {
        "tokens": lambda: generate(prompt(16), DECODED),
        "memory": lambda: ranks.exchange("measures", _resident_weight_bytes(model)),
        "decode": lambda: seconds(lambda: generate(new_prompt(1), DECODED)),
        "prefill": lambda: seconds(lambda: generate(new_prompt(PREFILLED), 1)),
        "predict decode": lambda: rates().predict(model.config, 1),
        "predict prefill": lambda: rates().predict(model.config, PREFILLED),
    }
    serve(answers)


def compare() -> Iterator[Comparison]:
    whole = Job(__name__, ranks=1, threads=2)
    wanted = whole.ask("tokens")
    split = Job(__name__, ranks=2, threads=1)
    assert split.ask("tokens") == wanted, "the shards disagree on the tokens"
    memory = [max(split.ask("memory"))], [0.6 * el.parallel.Plan.for_model(LARGER_MODEL, 1).weights[0]]
    yield Comparison("resident weights of the larger of 2 ranks", "0.6 of all", *memory, megabytes, goal=1)
    for work, tokens, passes in (("decode", DECODED, DECODED), ("prefill", PREFILLED, 1)):
        measure, show = partial(split.ask, work), rate(tokens, "tok/s")
        timings = interleave(measure, partial(whole.ask, work), rounds=9)
        yield Comparison(f"{work} on 2 ranks", "one process", *timings, show, goal=0.85)
        measured, models = interleave(measure, partial(split.ask, f"predict {work}"), rounds=3)
        bandwidth, flops, collective = (
            statistics.median(model[key] for model in models) for key in ("bandwidth", "flops", "collective")
        )
        peer = f"cost model with {bandwidth / 1e9:.0f} GB/s, {flops / 1e9:.0f} GFLOP/s and {collective * 1e6:.0f} µs"
        yield Comparison("the same", peer, measured, [passes * model["seconds"] for model in models], show, goal=None)
    whole.close()
    split.close()


if __name__ == "__main__":
    _serve()
