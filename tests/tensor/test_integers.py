"""The eight integer dtypes."""

import itertools

import array_api_strict as strict
import numpy as np
import pytest

import einloom as el
from tests.support.compiled import assert_same_bits, check
from tests.support.integers import INTEGERS, check_integer_operations, edges
from tests.support.numbers import eagerly

both_ways = pytest.mark.parametrize("transform", [eagerly, el.jit])


@both_ways
@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_operation_at_the_edges(dtype, transform):
    check_integer_operations(dtype, transform)


def test_promotion_is_the_standards():
    for left, right in itertools.product(INTEGERS, repeat=2):
        a, b = el.tensor(edges(left)[-1:]), el.tensor(edges(right)[-1:])
        assert (a / b).dtype == (a * 0.5).dtype == "float32"
        try:
            wanted = strict.asarray(a.numpy()) + strict.asarray(b.numpy())
        except TypeError:
            with pytest.raises(el.Error, match=rf"(?s)holds both {left} and {right}.*test_integers\.py"):
                a + b
        else:
            assert_same_bits(a + b, np.from_dlpack(wanted))


def test_a_chain_of_conversions_keeps_each_step():
    def chains(x):
        steps = itertools.permutations(["int8", "uint8", "int16", "uint32"], 2)
        return el.stack([x.astype(first).astype(second).astype("int64") for first, second in steps])

    check(chains, edges("int16"))


@both_ways
@pytest.mark.parametrize(
    ("dtype", "number"), [("uint8", 256), ("uint8", -1), ("int8", 128), ("uint64", -1), ("int64", 2**63)]
)
def test_a_python_integer_must_fit(dtype, number, transform):
    with pytest.raises(el.Error, match=dtype):
        transform(lambda x, n: x + n)(el.ones(2, dtype), number)
    with pytest.raises(el.Error, match=f"{number} does not fit in {dtype}"):
        el.tensor([1, number], dtype=dtype)


def test_so_must_an_exponent():
    with pytest.raises(el.Error, match="256 does not fit in uint8"):
        el.ones(2, "uint8") ** 256


@both_ways
def test_but_any_can_be_compared(transform):
    below, same = transform(lambda x, n: (x < n, x == -1))(el.tensor([0, 255], dtype="uint8"), 256)
    assert below.numpy().all() and not same.numpy().any()


@both_ways
def test_python_integers_reach_the_top_of_uint64(transform):
    numbers, factor = [1, 2**63 + 1, 2**64 - 1], 0x9E3779B97F4A7C15
    got = transform(lambda x, n: x * n ^ (2**64 - 2))(el.tensor(numbers, dtype="uint64"), factor)
    assert got.numpy().tolist() == [n * factor % 2**64 ^ (2**64 - 2) for n in numbers]
    with pytest.raises(el.Error, match="does not fit in int64"):
        el.tensor(2**63)


@both_ways
def test_a_huge_unsigned_index_does_not_count_from_the_end(transform):
    with pytest.raises(IndexError):
        transform(el.take)(el.arange(3), el.tensor([2**64 - 1], dtype="uint64"))


def test_they_are_saved_and_lent(tmp_path):
    arrays = {dtype: edges(dtype) for dtype in INTEGERS}
    el.save(tmp_path / "tree", arrays)
    for dtype, loaded in el.load(tmp_path / "tree").items():
        assert_same_bits(np.from_dlpack(loaded), arrays[dtype])


def test_a_python_integer_adapts_to_an_unsigned_carry():
    last, _ = el.scan(lambda _, x: (7, None), el.zeros((), "uint8"), length=2)
    assert (last.dtype, last.item()) == ("uint8", 7)
