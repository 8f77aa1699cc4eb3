"""Training in two MPI ranks of one thread each, against one process with two threads."""

import sys
from collections.abc import Iterator
from functools import partial

import einloom as el
from benchmarks import conversations
from benchmarks.harness import MODEL, Comparison, interleave, milliseconds, seconds
from benchmarks.jobs import Job, serve
from benchmarks.steppers import stepper

_CHATS = 8


def compare() -> Iterator[Comparison]:
    for kind, goal in (("LoRA", 0.9), ("full training", None)):
        ranks, alone = Job(__name__, 2, 1, kind), Job(__name__, 1, 2, kind)
        losses = [job.ask("loss") for job in (ranks, alone)]
        assert abs(losses[0] - losses[1]) < 1e-4, "the two disagree"
        timings = interleave(partial(ranks.ask, "time"), partial(alone.ask, "time"), rounds=7)
        yield Comparison(f"{kind} on {_CHATS} chats, two replicas", "one process", *timings, milliseconds, goal)
        ranks.close()
        alone.close()


if __name__ == "__main__":
    step = stepper(el.models.load(MODEL), conversations.chats(_CHATS), full=sys.argv[1] != "LoRA", lr=1e-6)
    serve({"loss": lambda: step()["loss"], "time": lambda: seconds(step)})
