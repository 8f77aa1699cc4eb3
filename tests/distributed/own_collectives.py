"""Run by every rank of one job, since starting a job costs more than any of these checks.

Each rank can compute every rank's tensors, and so the expected results without a collective.
"""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._distributed.buffers import Buffers
from einloom._distributed.replicas import replicas_for
from einloom.parallel import all_gather, all_reduce

RANK, RANKS = el.parallel.rank(), range(el.parallel.size())


def drawn(rank, *shape, dtype="float64"):
    return np.random.default_rng([rank, *shape]).normal(size=shape).astype(dtype)


def in_order(terms):
    return sum(terms[1:], terms[0])


def and_compiled(function):
    return function, el.jit(function)


def check_sums_have_the_bits_of_the_order_of_ranks():
    def tree(rank):
        sizes = {"empty": (0, 3), "scalar": (), "small": (3, 5), "medium": (5001,), "large": (3, 200_001)}
        own = {name: drawn(rank, *shape, dtype="float32") for name, shape in sizes.items()}
        return dict(sorted(own.items(), reverse=rank == 1)) | {"bytes": np.full(3, 200 + rank, np.uint8)}

    for function in and_compiled(all_reduce):
        own = el.tree.map(el.tensor, tree(RANK))
        totals = function(own)
        assert list(totals) == list(own)
        for name, total in totals.items():
            assert_array_equal(total, in_order([tree(rank)[name] for rank in RANKS]), strict=False)
            assert_array_equal(own[name], tree(RANK)[name])
        narrow = function(el.full((2,), 1 if RANK else 256, "bfloat16", names="a"))
        assert narrow.names == ("a",) and narrow.numpy()[0] == el.tensor(255 + len(RANKS), dtype="bfloat16").item()
        assert function({"any": np.array([RANK == 1, False]), "none": None})["any"].numpy().tolist() == [True, False]
        assert function(RANK + 1).item() == sum(RANKS) + len(RANKS)
        assert function({}) == {}


def check_small_tensors_travel_together():
    own, sizes, real = {i: drawn(RANK, 8, i + 1) for i in range(100)}, [], Buffers.sum
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Buffers, "sum", lambda self, buffer: (sizes.append(buffer.size), real(self, buffer)))
        totals = el.jit(all_reduce, donate_argnums=0)(own)
    assert sizes == [8 * 5050]
    assert_array_equal(totals[99], in_order([drawn(rank, 8, 100) for rank in RANKS]))


def check_summing_in_place_spares_what_is_still_needed():
    def program(x):
        doubled = 2 * x
        totals = all_reduce({"a": doubled, "b": doubled, "c": x, "d": x.T})
        return totals["a"] + doubled, totals["b"] - x, totals["c"] * totals["d"].T, all_reduce(doubled)[::2]

    own = el.tensor(drawn(RANK, 300, 301))
    for got, wanted in zip(el.jit(program, donate_argnums=0)(own + 0), program(own), strict=True):
        assert_array_equal(got, wanted)


def check_gathering():
    def tree(rank):
        return {"a": drawn(rank, 2, 3), "b": drawn(rank, 4, 1), "c": drawn(rank, 2, 70_001), "d": np.full((1, 1), -0.0)}

    for axis in (0, -1):
        for function in and_compiled(lambda own, axis=axis: all_gather(own, axis)):
            wholes = function(tree(RANK))
            for name, whole in wholes.items():
                assert whole.numpy().tobytes() == np.concatenate([tree(r)[name] for r in RANKS], axis).tobytes()
    uneven = all_gather({"x": el.tensor(drawn(RANK, RANK, 2), ("row", "column"), "bfloat16")}, "row")["x"]
    assert uneven.names == ("row", "column")
    assert_array_equal(uneven, el.tensor(np.concatenate([drawn(r, r, 2) for r in RANKS]), dtype="bfloat16"))
    dynamic = el.jit(lambda x: all_gather(x, "row").sum("row"), dynamic={"row": 9})
    for rows in (2, 5):
        assert dynamic(el.full((rows,), RANK, names="row")).item() == rows * sum(RANKS)


class Together:
    """Stands for all ranks at once: a tensor has a first axis with a row for each."""

    @staticmethod
    def sum(x):
        return el.tree.map(lambda x: el.stack([x.sum(0)] * len(RANKS)), x)

    @staticmethod
    def gather(x):
        return el.stack([x.reshape(1, -1)[0]] * len(RANKS))


class Apart:
    """The first axis has this rank's row alone."""

    sum = staticmethod(all_reduce)
    gather = staticmethod(all_gather)


def straight(ranks, x, weight):
    totals = ranks.sum({"moving": el.sin(x) * weight, "fixed": weight, "unused": x * x})
    return el.tanh(totals["moving"] * x) * totals["fixed"] + el.sin(ranks.gather(x * x))[:, 1:4] * weight


def looping(ranks, x, weight):
    def step(carry, factor):
        carry = el.tanh(ranks.sum(carry * weight) * factor) + ranks.sum(weight) * x
        return carry, ranks.gather(carry)[:, -3:]

    last, rows = el.scan(step, x, np.float32([0.3, -0.2]))
    return last * weight + rows.sum(0)


def branching(ranks, x, weight):
    shared = ranks.sum(weight).sum()
    taken = el.cond(shared * shared >= 0, lambda x: el.sin(ranks.sum(x * weight)) * x, lambda x: x, x)
    return el.cond(shared * shared < 0, lambda x: ranks.sum(x), el.cos, taken)


def recomputing(ranks, x, weight):
    block = el.checkpoint(lambda x: straight(ranks, x, weight))
    return el.scan(lambda x, _: (block(x), None), block(x), length=2)[0]


def mapping(ranks, x, weight):
    return el.vmap(lambda factor: straight(ranks, x * factor, weight))(np.array([1.0, -0.5])).sum(0)


def check_derivatives_are_those_of_the_sum_of_all_ranks_losses():
    everything = [el.tensor(np.stack([drawn(10 * i + rank, 3) for rank in RANKS])) for i in range(3)]
    for program in (straight, looping, branching, recomputing, mapping):

        def derivatives(ranks, x, weight, tangent, program=program):
            def loss(x):
                return (program(ranks, x, weight) * weight).sum()

            forward = el.jvp(lambda x: program(ranks, x, weight), (x,), (tangent,))
            second = el.grad(lambda x: (el.grad(loss)(x) * tangent).sum())(x) if program is straight else x
            return *forward, el.grad(loss)(x), second

        expected = derivatives(Together, *everything)
        for function in and_compiled(lambda *own: derivatives(Apart, *own)):
            for got, wanted in zip(function(*[x[RANK : RANK + 1] for x in everything]), expected, strict=True):
                assert_allclose(got[0], wanted[RANK], 1e-9, 1e-12, err_msg=program.__name__)


def check_the_other_transforms():
    x, count = el.tensor(drawn(RANK, 3)), len(RANKS)

    def function(x):
        return all_reduce(x * x) * (RANK + 1)

    slopes = in_order([2 * drawn(rank, 3) for rank in RANKS]) * (RANK + 1)
    assert_allclose(el.jit(el.jacfwd(function))(x), np.diag(slopes))
    weights, pull_back = sum(RANKS) + count, el.vjp(function, x)[1]
    for factor in (1, 2):
        assert_allclose(pull_back(factor * el.ones_like(x))[0], factor * weights * 2 * x)
    backward = el.compile(el.pullback(el.linearize(el.trace(function, x))))
    assert_allclose(el.tree.flatten(backward(x, el.ones_like(x)))[0][0], weights * 2 * x)
    assert_allclose(el.jacrev(function)(x), np.diag(weights * 2 * x))
    assert_allclose(el.jit(el.hessian(lambda x: function(x).sum()))(x), weights * 2 * np.eye(3))
    some_rows = el.vmap(lambda taken, x: el.cond(taken, all_reduce, lambda x: x, x))
    assert el.jit(some_rows)(np.array([True, False, True]), el.ones(3)).numpy().tolist() == [count, 1, count]


def check_a_custom_rule_may_hold_a_collective():
    shared = el.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, cotangent: (all_reduce(cotangent),))
    for function in and_compiled(el.grad(lambda w: shared(w) * RANK)):
        assert function(1.0).item() == sum(RANKS)


def check_ranks_with_different_programs():
    def own_program(x):
        """One rank ignores a result, one has no rows, and one sums the same value twice."""
        part = x.sum()
        first, second = all_reduce(part), all_reduce(part if RANK == 1 else 2 * part)
        return second if RANK == 0 else second + 0 * first

    expected = sum(rank * (1 if rank == 1 else 2) for rank in RANKS)
    for function in (el.jit(own_program), el.jit(own_program, dynamic={"row": 9}), and_compiled(own_program)[RANK % 2]):
        assert function(el.ones(RANK, names="row")).item() == expected
    count = el.jit(lambda x: el.while_loop(lambda s: s[1] > 0, lambda s: (s[0] + 1, all_reduce(x - s[0])), (0, 1)))
    assert count(2 * RANK)[0].item() == len(RANKS)


def check_a_collective_in_a_body_runs_though_nothing_reads_it():
    bodies = [
        lambda x: el.scan(lambda carry, _: (carry * carry, all_reduce(carry)), x, length=1)[0],
        lambda x: el.checkpoint(lambda x: (x * x, all_reduce(x)))(x)[0],
        lambda x: el.cond(x > 0, lambda: (x * x, all_reduce(x)), lambda: (x, x))[0],
        lambda x: (x * x, el.while_loop(lambda total: total < 2, all_reduce, x))[0],
    ]
    for body in bodies:
        assert el.jit(el.grad(body))(1.0).item() == 2 if RANK else all_reduce(1.0).item() == len(RANKS)


def check_mismatches_raise_in_every_rank_and_the_job_goes_on():
    odd, x = RANK == 1, el.ones((2, 2), names=("a", "b"))

    def one_of_two(x):
        return [all_reduce(x), all_reduce(2 * x)][odd].sum()

    def out_of_range(x, index):
        return all_reduce(all_reduce(x.unnamed()[index]))

    for call, error, message in [
        (lambda: all_reduce(el.ones(2 + odd)), el.ShapeError, r"shape \[2\], but rank 1 with the shape \[3\]"),
        (lambda: el.jit(all_gather)(el.ones(2 + odd)), el.ShapeError, "pad them"),
        (lambda: all_gather(el.ones((2 + odd, 1))), el.ShapeError, "only along"),
        (lambda: el.jit(all_reduce)(x.transpose("b", "a") if odd else x), el.ShapeError, r"axes \('b', 'a'\)"),
        (lambda: all_reduce({"w": x, "u" if odd else "v": x}), el.ShapeError, r"\['v'\].*\['u'\]"),
        (lambda: all_reduce({"v": el.ones(1 + odd), "w": el.ones(2 - odd)}), el.ShapeError, r"\['v'\]"),
        (lambda: all_reduce(x.astype("int32") if odd else x), el.ShapeError, "int32"),
        (lambda: el.jit(all_gather if odd else all_reduce)(x), el.ShardingError, "while rank 1 runs all_gather"),
        (lambda: el.jit(el.grad(one_of_two))(x), el.ShardingError, "collective 1.*collective 2"),
        (lambda: el.jit(out_of_range)(x, 5 * odd), el.Error, "5 is out of range" if odd else "rank 1 has failed"),
        (lambda: all_reduce({"text": "a"}), el.Error, "holds a str"),
        (lambda: all_reduce([x] * 7), el.ShardingError, "got 7 parts"),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert all_reduce(1).item() == len(RANKS)


def check_a_nan_is_traced_without_a_lone_collective():
    with el.debug.check_nans():
        function = el.jit(lambda x: el.log(all_reduce(x) - (100 if RANK == 1 else 0)))
        if RANK == 1:
            with pytest.raises(el.Error, match="without jit"):
                function(el.ones(2))
        else:
            function(el.ones(2))
    assert all_reduce(1).item() == len(RANKS)


def check_an_accelerator_goes_through_the_host():
    x, weight = (el.tensor(drawn(10 * i + RANK, 1, 3), dtype="float32") for i in range(2))
    gradient = el.grad(lambda x, weight: looping(Apart, x, weight).sum())
    result = el.jit(gradient, device="mlx")(x, weight)
    assert result.device == all_reduce(x.to("mlx")).device == all_gather(x.to("mlx")).device == "mlx"
    assert_allclose(result, gradient(x, weight), 1e-4, 1e-5)


def check_sharding_changes_no_result():
    def step(up, down, x):
        def loss(weights):
            y = el.contract(el.tanh(el.contract(x, weights["up"], "embed")), weights["down"], "mlp")
            return all_reduce((y * y).sum())

        total, gradients = el.value_and_grad(loss)({"up": up, "down": down})
        return all_reduce(gradients | {"loss": total, "signs": up > 0}), all_gather(gradients["up"], "embed")

    up, down = el.tensor(drawn(0, 4, 5), ("embed", "mlp")), el.tensor(drawn(1, 5, 4), ("mlp", "embed"))
    for shards in {2, len(RANKS)}:
        replica = RANK // shards
        x = el.tensor(drawn(replica, 3 * replica + 1, 4), ("row", "embed"))
        for device in ("cpu", "mlx"):
            operands = [own.astype("float32") for own in (up, down, x)]
            got = el.jit(step, shard={"mlp": shards}, device=device)(*operands)
            el.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), got, step(*operands))
    with pytest.raises(el.ShardingError, match="gradient of all_gather"):
        el.jit(el.grad(lambda up: all_gather(up, "embed").sum()), shard={"mlp": 2})(up)
    with pytest.raises(el.ShardingError, match="not a multiple"):
        el.jit(abs, shard={"mlp": 3})(up)


def check_a_failure_in_one_shard_reaches_every_replica():
    def program(table, indices):
        found = el.take(table, indices, "row")
        return all_reduce(all_reduce(found).sum() * found).sum()

    table, indices = el.ones(3, names="row"), el.tensor([0, 7 if RANK < 2 else 1], "mlp")
    for device in ("cpu", "mlx"):
        with pytest.raises(el.Error, match=r"7 is out of range|failed"):
            el.jit(program, shard={"mlp": 2}, device=device)(table, indices)
        assert all_reduce(1).item() == len(RANKS)


def check_replicas_sum_split_tensors_without_gathering():
    replicas, sizes, real = replicas_for(2), [], Buffers.sum
    assert (replicas.count, replicas.index) == (2, RANK // 2)
    assert replicas.exchange("tells", RANK) == [0, 2]
    own = {"split": el.tensor(drawn(replicas.index, 5, 10), ("mlp", "embed")), "whole": el.tensor(RANK // 2 + 1.0)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Buffers, "sum", lambda self, buffer: (sizes.append(buffer.size), real(self, buffer)))
        totals = el.jit(replicas.summed, shard={"mlp": 2})(own)
    assert max(sizes) == (20, 30)[RANK % 2]
    assert_array_equal(totals["split"], drawn(0, 5, 10) + drawn(1, 5, 10))
    assert totals["whole"].item() == 3


WITH_SHARDS = [
    check_sharding_changes_no_result,
    check_a_failure_in_one_shard_reaches_every_replica,
    check_replicas_sum_split_tensors_without_gathering,
]

if __name__ == "__main__":
    checks = [check for name, check in list(globals().items()) if name.startswith("check_")]
    for check in checks:
        if (check in WITH_SHARDS) == (sys.argv[1] == "shards"):
            check()
            print(check.__name__, flush=True) if RANK == 0 else None
