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
