"""The reference interpreter defines what compiled code must give, and NumPy defines the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import einloom as el
from tests.support.compiled import assert_close, assert_same_bits, check, whole_numbers

RNG = np.random.default_rng(0)
X, Y = whole_numbers(RNG, 2, 3, 4), whole_numbers(RNG, 3, 1)
IDS = np.array([[0, -1], [2, 2]])

# Each runs with `m` as NumPy on arrays, and as einloom on tensors.
EXPRESSIONS = [
    "x + y, x - 2, 2 - x, x * y, x / 4, x // 2, x % -2, x ** 2, 2 ** y, -x, abs(x)",
    "x < y, x <= 0, 0 > x, x >= y, x == y, x != y, (x > 0) & (y > 0), (x > 0) | (y > 0), ~(x > 0)",
    "m.maximum(x, y), m.minimum(x, 0), m.clip(x, -1, y), m.clip(x, None, 1), m.where(x > y, x, 0)",
    "m.sign(x), m.floor(x / 2), m.isfinite(x / y), m.sqrt(x * x)",
    "x.sum(), m.sum(x, (0, -1), keepdims=True), x.mean(2), x.var(2), m.var(x, 0, ddof=1), (x > 0).sum(1)",
    "x.max(1), m.min(x), m.any(x > 2, 0), (x > -3).all(axis=(1, 2)), x.argmax(), m.argmax(x, 1, keepdims=True)",
    "x.cumsum(), m.cumsum(x, -2), x[:0].sum(0), x[:0].any(), x.sum(())",
    "x.reshape(-1, 2), m.reshape(x, 24), x.T, x.mT, m.transpose(x, (1, 0, 2)), m.broadcast_to(y, (2, 3, 5))",
    "m.concat([x, x[:, :1]], 1), m.concat([x, y], axis=None), m.stack([x, -x], -1), m.stack([y, y])",
    "*m.split(x, 2, 2), *m.split(x, [1, 3, 9], axis=-1), *m.split(x, [3, 1], 2)",
    "m.pad(x, 1), m.pad(y, ((0, 2), (1, 0)), constant_values=7), m.pad(x, (1, 2), 'reflect'), m.pad(y, 2, 'edge')",
    "m.take(x, ids), m.take(x, ids, axis=1), m.take(x, -1, 0), m.take_along_axis(x[0], ids[:, :1][[0, 1, 0]], 1)",
    "x[1], x[-1, 2, 3], x[..., None, ::-1], x[:, ids], x[1, :, ids], x[5:], x[:, [2, 0], 1], x[()], x[:, -9:9]",
    "m.arange(5), m.arange(7, -4, -3), m.arange(3, 1), m.arange(1, 2, 0.25, dtype='float32')",
    "m.eye(3, 4, 1, dtype='int32'), m.zeros((2, 0), 'bool'), m.full((2,), 3), m.ones_like(y), m.zeros_like(x, 'int64')",
    "x.mT @ y, y[:, 0] @ x, x @ x[0, 0], y[:, 0] @ y[:, 0], m.matmul(x[..., :0], x.mT[:, :0])",
    "m.einsum('abc,bd', x, y), m.einsum('...c,...c->...', x, y), m.einsum('aii->ai', x[..., :3]), m.einsum('abc->', x)",
    "x.astype('int32') // 2, x.astype('int64') % 3, x.astype('float16') * 2, x.astype('bool')",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expressions(expression):
    def run(m, x, y):
        return eval(f"({expression})", {"m": m, "x": x, "y": y, "ids": IDS})

    with np.errstate(all="ignore"):
        for got, wanted in zip(check(lambda x, y: run(el, x, y), X, Y), run(np, X, Y), strict=True):
            assert_close(got, wanted)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(data=st.data(), shape=arrays.array_shapes(min_dims=0, min_side=0, max_side=4))
def test_subscripts(data, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    assert_close(el.tensor(array)[index], array[index])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(shapes=arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=3, min_side=0, max_side=4))
def test_matmul_broadcasts_every_batch_axis(shapes):
    a, b = (whole_numbers(RNG, *shape) for shape in shapes.input_shapes)
    assert_close(check(el.matmul, a, b), a @ b)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", 2.5, "float16"),
        ("bfloat16", "int64", "bfloat16"),
        ("bfloat16", "float16", "float32"),
        ("float32", "int64", "float32"),
        ("float32", "float64", "float64"),
        ("int32", 2, "int32"),
        ("int32", 2.5, "float32"),
        ("int32", "int64", "int64"),
        ("bool", "int32", "int32"),
    ],
)
def test_promotion_follows_jax(left, right, result):
    a, b = el.ones((2,), left), el.ones((2,), right) if isinstance(right, str) else right
    assert {(a * b).dtype.name, (b + a).dtype.name, el.jit(lambda a, b: a * b)(a, b).dtype.name} == {result}


def test_a_python_float_keeps_its_digits_beside_float64():
    assert_same_bits(check(lambda x, step: x * 0.1 + step, np.ones(1), 0.2), [0.1 + 0.2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_sums_accumulate_wider(dtype):
    total, product = check(lambda x: (x.sum(), x[None] @ el.stack([x, x], 1)), np.ones(4096, dtype))
    assert total.item() == product[0, 0].item() == 4096


@pytest.mark.parametrize("run", [lambda f: f, el.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("index", [3, -4, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: el.take(x, i, 1),
        lambda x, i: el.scatter_add(x, i[None], x[:, :1], 1),
        lambda x, i: el.dynamic_slice(x, i, 1, 1),
        lambda x, i: el.dynamic_update(x, x[:, :1], i, 1),
    ],
)
def test_an_index_out_of_range_is_an_index_error(run, index, f):
    with pytest.raises(IndexError, match=str(index)) as caught:
        run(f)(el.tensor(X), el.tensor(index)).numpy()
    assert isinstance(caught.value, el.Error)


def test_tensors_are_immutable():
    array = X.copy()
    tensor = el.tensor(array)
    array[:] = 9
    assert_close(np.from_dlpack(tensor), X)
    with pytest.raises(ValueError, match="read-only"):
        tensor.numpy()[0] = 1
    with pytest.raises(el.Error, match="immutable"):
        tensor[0] = 1
