"""Branches, loops and prints on two ranks, which must always go the same way."""

from tests.support.control_programs import PRINTED
from tests.support.ranks import script, succeed


def test_ranks_branch_loop_and_fail_together_and_the_first_prints():
    program = script("""
        import pytest
        from tests.support.control_programs import PROGRAMS, assert_trees_close, draw, in_python, noisy

        own = PROGRAMS["nested"]
        sharded = el.jit(lambda n, x, w: own(el, n, x.unnamed(), w.unnamed()), shard={"b": 2})
        for seed in range(4):
            n, x, w = draw(seed)
            assert_trees_close(sharded(n, x.named("b"), w.named("a", "b")), in_python(own)(n, x, w))

        def endless(table, indices):  # only the second rank holds the index that goes out of range
            step = lambda s: (s[0] + 1, s[1] + el.take(table, s[0], "row").sum())
            return el.while_loop(lambda s: s[1] > -1, step, (indices, 0.0))[1]

        for device in ("cpu", "mlx"):
            assert el.jit(noisy, shard={"e": 2}, device=device)(el.tensor([1.0, 2.0], ("e",))).numpy()[1] == 16
            with pytest.raises(el.Error, match="5 is out of range"):
                el.jit(endless, shard={"e": 2}, device=device)(el.ones(5, names="row"), el.tensor([0, 3], ("e",)))
    """)
    assert succeed(program, program, timeout=100).stdout.splitlines() == PRINTED * 2
