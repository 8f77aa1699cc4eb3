"""The collectives of a program's own, and replicas. The checks themselves are in `own_collectives.py`."""

import sys

import numpy as np
import pytest

import einloom as el
from tests.support.ranks import launch, script, succeed


@pytest.mark.parametrize(("ranks", "checks", "last"), [(3, "plain", "through_the_host"), (4, "shards", "gathering")])
def test_ranks_combine_their_own_tensors(ranks, checks, last):
    done = succeed(*[[sys.executable, "-m", "tests.distributed.own_collectives", checks]] * ranks)
    assert done.stdout.endswith(last + "\n")


def test_a_process_alone_is_a_job_of_one_rank():
    x = el.tensor([[1.0, 2.0]], ("row", "column"))
    assert (el.parallel.rank(), el.parallel.size()) == (0, 1)
    for collective in (el.parallel.all_reduce, el.parallel.all_gather):
        whole = el.jit(collective)({"x": x, "rest": [np.ones(3), None]})
        assert whole["x"].names == x.names and np.array_equal(whole["x"], x) and whole["rest"][0].shape == (3,)
        assert np.array_equal(el.grad(lambda x, f=collective: (f(x) * x).sum())(x), 2 * x)
    assert el.parallel.all_reduce(2.5).item() == 2.5
    assert el.parallel.all_reduce(x * n for n in (1, 2)).numpy().tolist() == [[3, 6]]


def test_a_rank_that_ends_is_missed_by_its_replica_while_the_other_replica_waits_for_it():
    program = script("""
        total = el.jit(lambda x: el.parallel.all_reduce(x).sum(), shard={"mlp": 2})
        for _ in range(1 if rank == 1 else 2):
            total(el.ones(4, names="mlp"))
    """)
    done = launch(*[program] * 4, timeout=60)
    assert done.returncode != 0 and "rank 1 has ended" in done.stderr
