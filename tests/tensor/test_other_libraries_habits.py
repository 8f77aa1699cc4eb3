"""Calls as they are written in NumPy, JAX and PyTorch either work, or say what to write and where."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom import nn

TENTHS = [0.1, 0.2, 0.3]
x = el.tensor([[3.0, 1.0, 2.0], [0.0, 5.0, 4.0]])
pixels = el.tensor([1, 7, 200], dtype="uint8")


def test_a_list_of_floats_reaches_float64_unrounded():
    ones, tenths = el.ones(3, "float64"), np.array(TENTHS)
    for result in (ones * TENTHS, el.where(ones < 0, ones, TENTHS), el.full(3, TENTHS, "float64")):
        assert_array_equal(result, tenths, strict=True)
    eye = el.eye(3, dtype="float64")
    products = eye @ TENTHS, el.vecdot(eye, TENTHS), el.tensordot(eye, TENTHS, 1), el.einsum("ij,j", eye, TENTHS)
    reductions = [reduce([TENTHS], 0, "float64") for reduce in (el.sum, el.prod, el.mean)]
    for result in (*products, *reductions, el.astype(TENTHS, "float64")):
        assert_array_equal(result, tenths, strict=True)
    assert el.isin(tenths, TENTHS[:2]).numpy().tolist() == [True, True, False]
    assert el.searchsorted(tenths, TENTHS).numpy().tolist() == [0, 1, 2]
    assert (el.ones(3, "bfloat16") * TENTHS).dtype == "float32"


def test_a_search_takes_integers_that_the_table_cannot_hold():
    assert el.isin(pixels, -255).numpy().tolist() == [False] * 3
    search = el.jit(lambda table, n: el.searchsorted(table, n))
    assert [search(pixels, n).item() for n in (-249, 8, 257)] == [0, 2, 3]
    huge = el.tensor([1, 2**63 + 1], dtype="uint64")
    assert el.isin(huge, [1, 7]).numpy().tolist() == [True, False]
    assert el.searchsorted(huge, [0, 7]).numpy().tolist() == [0, 1]


def test_hashes_serve_as_segments():
    q, segments = el.random.normal(el.random.key(0), (1, 2, 4, 8)), np.array([[0, 0, 1, 1]], np.uint64)
    wanted = nn.attention(q, q, q, segments=segments)
    assert_array_equal(nn.attention(q, q, q, segments=segments + np.uint64(2**63)), wanted)


def test_numpy_s_forms_of_arguments():
    assert_array_equal(el.sort(x, axis=None), np.sort(x, axis=None))
    assert_array_equal(el.argsort(x, axis=None, descending=np.True_), np.argsort(-x, axis=None))
    assert_array_equal(x.sum(np.array(1)), [6, 9])
    assert_array_equal(el.split(x, np.array(3), axis=1)[2], [[2], [4]])
    assert_array_equal(el.roll(pixels, el.tensor(2**64 - 2, dtype="uint64")), [7, 200, 1])
    assert el.finfo(x).tiny == np.finfo(np.float32).tiny
    assert el.with_precision(el.matmul, el.bfloat16)([257.0], [257.0]).item() == 256**2


def test_in_and_divmod():
    assert 5 in x and 7 not in x and None not in x
    assert_array_equal(divmod(x, -2), divmod(x.numpy(), -2))
    assert_array_equal(divmod(9, pixels), divmod(9, pixels.numpy()))


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padding_by_name_is_pytorch_s(padding):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    images, weight = rng.standard_normal((2, 3, 7, 9)), rng.standard_normal((4, 3, 2, 4))
    wanted = torch.conv2d(torch.tensor(images), torch.tensor(weight), padding=padding, dilation=(3, 2))
    result = nn.conv2d(images.transpose(0, 2, 3, 1), weight, padding=padding, dilation=(3, 2))
    assert_allclose(result.transpose(0, 3, 1, 2), wanted.numpy())
    for own in (padding, (2,)):
        wanted = torch.conv1d(torch.tensor(images[:, :, 0]), torch.tensor(weight[:, :, 0]), padding=own)
        assert_allclose(nn.conv1d(images[:, :, 0].mT, weight[:, :, 0], padding=own).mT, wanted.numpy())


MISTAKES = {
    "max_pool2d has no argument 'kernel_size'; write size=": lambda: nn.max_pool2d(x, kernel_size=2),
    "write classes=": lambda: nn.one_hot(pixels, num_classes=3),
    "write causal=": lambda: nn.attention(x, x, x, is_causal=True),
    "the positions are at.batch": lambda: nn.attention(x, x, x, score=lambda s, b, h, i, j: s),
    "write go_on=": lambda: el.while_loop(cond_fun=abs, body_fun=abs, init_val=0),
    "the compiler chooses": lambda: el.scan(abs, 0, x, unroll=2),
    "its arguments are axis, dtype, keepdims": lambda: x.sum(where=x > 0),
    "give a dtype as dtype=": lambda: el.random.normal(el.random.key(0), (2,), el.float64),
    "dtype 3 is not supported": lambda: el.zeros(2, 3),
    "needs a stride of 1": lambda: nn.conv1d(x[None], x[..., None], stride=2, padding="same"),
    "this list holds traced tensors": lambda: el.jit(lambda x: el.sum([x[0], x[1]]))(x),
    "join them first": lambda: el.jit(lambda x: el.take(x, [el.argmax(x), 0]))(x),
    "stack needs a list of tensors": lambda: el.stack(1.0, 2.0),
    "an axis is an int or a name": lambda: el.concat(x, x),
    "expected an integer": lambda: el.split(x, 0.5),
    "start, stop and step must be numbers": lambda: el.arange([2, 3]),
    "the step must not be zero": lambda: el.arange(0, 1, 0),
    "needs one element": lambda: bool(x),
    "tensors are immutable": lambda: x.__setitem__(0, 1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_its_cause_and_line(message):
    with pytest.raises(el.Error, match=message) as caught:
        MISTAKES[message]()
    assert str(caught.value).endswith(f"at test_other_libraries_habits.py:{MISTAKES[message].__code__.co_firstlineno}")


def test_an_index_out_of_range_names_its_line_also_in_compiled_code():
    def lookups(x, i, j):
        row = x[i]
        return row[j]

    first = lookups.__code__.co_firstlineno
    for f in (lookups, el.jit(lookups), el.jit(el.grad(lambda *given: lookups(*given) ** 2))):
        for i, j, line in ((2, 0, first + 1), (0, 3, first + 2)):
            with pytest.raises(IndexError, match=rf"at test_other_libraries_habits\.py:{line}$"):
                f(x, el.tensor(i), el.tensor(j))
