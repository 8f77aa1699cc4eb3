import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from tests.support.compiled import assert_same_bits
from tests.support.sharding import collectives, partitioned

X = np.arange(35, dtype=np.float32).reshape(5, 7)
NAMES = ("row", "mlp")


def addresses(tensor):
    return [part.host_bytes().address for part in tensor._value.stored().own_parts]


def test_results_stay_split_and_are_updated_in_place():
    step = el.jit(lambda x: x + 1, donate_argnums=0, shard={"mlp": 3})
    x = step(el.tensor(X, NAMES))
    places, seen = addresses(x), x.numpy()
    x = step(step(x))
    assert addresses(x) == places and not x._value.stored()._gathered
    assert_array_equal([seen, x], [X + 1, X + 3])


def test_a_split_result_works_anywhere(tmp_path):
    def split():
        return el.jit(lambda x: x * 2, shard={"mlp": 3})(el.tensor(X, NAMES))

    el.save(tmp_path / "x", split())
    closed_over = split()
    others = [{}, {"shard": {"mlp": 2}}, {"shard": {"row": 3}}, {"donate_argnums": 0}]
    results = [el.jit(lambda x: x + 0, **options)(split()) for options in others]
    for result in (*results, split() + 0, el.load(tmp_path / "x"), el.jit(lambda: closed_over * 1)()):
        assert result.names == NAMES
        assert_array_equal(result, 2 * X)


@pytest.mark.parametrize("axis", NAMES)
def test_donation_spares_other_holders_of_the_parts(axis):
    step = el.jit(lambda x: x + 1, donate_argnums=0, shard={axis: 2})
    for x in (el.tensor(X, NAMES), step(el.tensor(X - 1, NAMES))):
        alias = x.named(*NAMES)
        assert_array_equal(step(x), X + 1)
        assert_array_equal(step(alias.named(*NAMES)), X + 1)
        assert_array_equal(alias, X)


def test_random_draws_nan_and_signed_zeros_do_not_depend_on_the_shards():
    def f(x, key):
        return el.random.uniform(key, x.shape, x.names), x.max("mlp"), el.take(x, el.tensor([0, 6], "i"), "mlp")

    arguments = el.tensor(np.where(X == 8, np.nan, -X), NAMES), el.random.key(3)
    el.tree.map(assert_same_bits, el.jit(f, shard={"mlp": 4})(*arguments), f(*arguments))


def test_a_sixteen_bit_sum_is_rounded_once():
    x = el.tensor([256, 1, 1], "mlp", "bfloat16")
    assert [y.item() for y in el.jit(lambda x: (x.sum(), el.contract(x, x / x, "mlp")), shard={"mlp": 3})(x)] == [
        258
    ] * 2


@pytest.mark.parametrize("shards", [2, 5])
def test_a_large_vocabulary_is_never_gathered(shards):
    rng, vocab = np.random.default_rng(0), 20_011
    x, w = (
        el.tensor(rng.standard_normal((128, 4)), ("token", "e")),
        el.tensor(rng.standard_normal((vocab, 4)), ("v", "e")),
    )
    targets = el.tensor(np.r_[0, vocab - 1, vocab // shards, vocab // shards - 1, rng.integers(0, vocab, 124)], "token")
    f = el.value_and_grad(lambda x, w: el.nn.cross_entropy(el.contract(x, w, "e"), targets, "v"), (0, 1))
    graph = partitioned(f, (x, w), ["v"], shards).graph
    assert sum(operation.primitive.name == "checkpoint" for operation in graph.operations) >= 10
    assert {shape for _, shape in collectives(graph)} == {(128,), (shards, 128), (128, 4)}
    el.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), el.jit(f, shard={"v": shards})(x, w), f(x, w))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shard": {"mlp": 2, "row": 3}}, "must be equal"),
        ({"shard": {"mlp": 0}}, "number of shards"),
        ({"shard": 2}, "axis names"),
        ({"shard": {"mpl": 2}}, '"mpl".* mlp, row'),
        ({"shard": {"mlp": 2}, "dynamic": {"mlp": 9}}, "dynamic"),
    ],
)
def test_misuse_is_explained(options, cause):
    with pytest.raises(el.ShardingError, match=cause):
        el.jit(el.exp, **options)(el.tensor(X, NAMES))


def test_one_absent_axis_among_others_is_a_warning():
    with pytest.warns(UserWarning, match='"heads"'):
        assert_array_equal(el.jit(abs, shard={"mlp": 2, "heads": 2})(el.tensor(X, NAMES)), X)
