import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._ops.threefry import threefry

KEY, COUNT = el.random.key(7), 200_000


@pytest.mark.parametrize(
    ("key", "counter", "wanted"),
    [(0, 0, 0x99BA4EFE_6B200159), (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC)],
)
def test_the_cipher_gives_the_known_answers_of_random123(key, counter, wanted):
    words = np.array([[key], [counter]], np.uint64).view(np.int64)
    assert threefry(*words).view(np.uint64).item() == wanted


def test_distributions():
    uniform, normal = el.random.uniform(KEY, (COUNT,)).numpy(), el.random.normal(KEY, (COUNT,)).numpy()
    assert uniform.min() >= 0 and uniform.max() < 1
    assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.005)
    assert_allclose([normal.mean(), normal.std(), (abs(normal) > 2).mean()], [0, 1, 0.0455], atol=0.007)
    logits = el.log(el.tensor([0.2, 0, 0.8], ("class",))).expand(draw=COUNT)
    assert_allclose(np.bincount(el.random.categorical(KEY, logits, "class")) / COUNT, [0.2, 0, 0.8], atol=0.005)


def test_split_keys_are_independent():
    draws = [el.random.normal(key, (COUNT,)) for key in (KEY, *el.random.split(KEY))]
    assert_allclose(np.corrcoef(draws), np.eye(3), atol=0.01)


def test_compiled_draws_are_the_same():
    def draw(key):
        return el.random.uniform(el.random.split(key, 3)[2], (300, 301), ("a", "b"))

    assert_array_equal(el.jit(draw)(KEY), draw(KEY))


def test_a_seed_is_not_a_key():
    with pytest.raises(el.Error, match=r"el\.random\.key"):
        el.random.normal(0, (2,))


def test_released_draws_keep_their_bits():
    assert el.random.split(KEY).numpy().tolist() == [8693874831913282401, -171341191936862440]
    assert el.random.uniform(KEY, (2,), dtype="float64").numpy().tolist() == [0.8539704840089091, 0.36179384723530983]


def assert_evenly_spread(bins, count):
    """Pearson's statistic within five standard deviations of its mean, on either side."""
    seen = np.bincount(np.asarray(bins, np.int64), minlength=count)
    assert len(seen) == count
    statistic = ((seen - seen.mean()) ** 2 / seen.mean()).sum()
    assert abs(statistic - (count - 1)) < 5 * (2 * (count - 1)) ** 0.5


def test_folded_keys_meet_no_other_stream():
    numbers = np.concatenate([np.arange(-5000, 5000), np.arange(5000) + np.iinfo("int64").min])
    folded = el.jit(el.vmap(lambda n: el.random.fold_in(KEY, n)))(numbers).numpy()
    others = el.random.split(KEY, 5000).numpy(), threefry(np.full(5000, KEY.item()), np.arange(5000))
    assert len(np.unique(np.concatenate([folded, *others]))) == 25_000
    same = 3, 3 + 2**64, np.uint8(3), el.tensor(3, dtype="int32")
    assert {el.random.fold_in(KEY, n).item() for n in same} == {folded[5003]}
    assert el.random.fold_in(KEY, np.uint64(2**64 - 1)).item() == folded[4999]
    assert_evenly_spread(el.vmap(el.random.uniform)(folded) * 50, 50)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-30, 30, "int64"),
        (0, 256, "uint8"),
        (-128, 128, "int8"),
        (0, 3 * 2**30, "uint32"),
        (-(2**63), 2**62, "int64"),  # where the remainder of one word would make a third twice as likely
        (-(2**63), 2**63, "int64"),
        (2**62, 2**64, "uint64"),
    ],
)
def test_randint_is_even_over_any_range(low, high, dtype):
    drawn = el.jit(lambda key: el.random.randint(key, 30_000, low, high, dtype=dtype))(KEY)
    assert drawn.dtype == dtype
    assert_array_equal(drawn, el.random.randint(KEY, 30_000, low, high, dtype=dtype))
    offsets, bins = drawn.numpy().astype(object) - low, min(high - low, 60 if high - low > 256 else 256)
    assert_evenly_spread(offsets * bins // (high - low), bins)
    assert_evenly_spread(offsets % bins, bins)


def test_randint_scales_a_fraction_of_128_bits_exactly():
    counts = np.random.default_rng(0).integers(1, 2**64, 2000, "uint64") >> np.arange(2000, dtype="uint64") % 50
    keys = KEY.numpy(), threefry(KEY.numpy()[None], np.array([-2]))
    upper, lower = (threefry(np.full(2000, key), np.arange(2000)).view("uint64").astype(object) for key in keys)
    drawn = el.jit(lambda high: el.random.randint(KEY, 2000, 0, high, dtype="uint64"))(counts)
    assert drawn.numpy().tolist() == list(counts.astype(object) * (upper * 2**64 + lower) >> 128)


def test_randint_takes_traced_and_named_bounds():
    def draw(low, high):
        return el.random.randint(KEY, (2, 500), low, high, ("row", "draw"), dtype="int32")

    drawn = el.jit(draw)(el.tensor([-2, 4], "row"), 5)
    assert drawn.names == ("row", "draw") and [set(row) for row in drawn.numpy()] == [set(range(-2, 5)), {4}]
    assert_array_equal(drawn[0], draw(-2, 5)[0])


@pytest.mark.parametrize("run", [lambda f: f, el.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (3, 3, "int64"),
        (np.array([0, 9]), 5, "int64"),
        (2**63 - 1, 5 - 2**63, "int64"),
        (0, 257, "uint8"),
        (-1, 5, "uint64"),
        (0, np.array(2**63 + 1, "uint64"), "int64"),
        (0, np.array(0, "uint64"), "uint64"),
        (0, 2.5, "int64"),
        (0, 2, "float32"),
        (np.zeros(3, int), 2, "int64"),
    ],
)
def test_randint_refuses_a_range_that_it_cannot_draw_from(run, low, high, dtype):
    with pytest.raises(el.Error, match="randint"):
        run(lambda low, high: el.random.randint(KEY, (2,), low, high, dtype=dtype))(low, high).numpy()


def test_every_permutation_is_as_likely():
    orders = el.jit(el.vmap(lambda key: el.random.permutation(key, 5)))(el.random.split(KEY, 30_000)).numpy()
    assert (np.sort(orders) == np.arange(5)).all()
    assert_evenly_spread(np.unique(orders, axis=0, return_inverse=True)[1].ravel(), 120)


def test_a_tensor_is_shuffled_as_its_positions_are():
    def shuffle(x):
        return el.random.permutation(KEY, x, "n"), el.random.permutation(KEY, x.sizes["n"], names="n")

    compiled = el.jit(shuffle, dynamic={"n": 300})
    for size in (300, 1, 0):
        x = el.random.normal(KEY, (2, size), ("row", "n"))
        shuffled, order = compiled(x)
        assert (shuffled.names, order.names) == (x.names, ("n",))
        assert_array_equal(order, el.random.permutation(KEY, size))
        assert_array_equal(shuffled, x.numpy()[:, order.numpy()])
    for bad in (-1, 2.5):
        with pytest.raises(el.Error):
            el.random.permutation(KEY, bad)


def test_an_unsigned_seed_counts_like_a_python_one():
    seed = 2**64 - 5
    assert el.random.key(np.uint64(seed)).item() == el.random.key(seed).item() == -5
