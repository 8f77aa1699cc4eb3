"""The shared table of operations, generated programs and edge values on each device, against the reference."""

from contextlib import nullcontext
from random import Random

import numpy as np
import pytest

import einloom as el
from einloom import nn
from einloom._backends.registry import find_device
from einloom._selftest.samples.table import SAMPLES
from tests.support.compiled import assert_close, eps, whole_numbers
from tests.support.random_programs import RandomProgram
from tests.support.slow import TRIES_ALL

pytestmark = pytest.mark.filterwarnings("ignore:mlx has no float64")
RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return el.tensor(RNG.standard_normal(shape), dtype=dtype)


def check(device, function, *arguments, places=64, **options):
    """Within some units in the last place of each result's largest element."""
    results = el.tree.flatten(el.jit(function, device=device, **options)(*arguments))[0]
    for number, (got, wanted) in enumerate(zip(results, el.tree.flatten(function(*arguments))[0], strict=True)):
        assert (got.device, got.names) == (device, wanted.names)
        values = np.asarray(wanted, np.float64)
        size = np.abs(values[np.isfinite(values)]).max(initial=1)
        # Both round a 16-bit result once, from float32 values that differ by a few of their own last places.
        assert_close(
            got,
            wanted,
            min(places, 1 if got.dtype.itemsize == 2 else places) * eps(got.dtype) * size,
            f"result {number}",
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_every_primitive_with_its_pullback(device, sample, dtype):
    def both(seed, *xs):
        result, pull = el.vjp(sample.function, *xs)
        return result, pull(seed)

    xs = sample.draw(dtype=dtype)
    like = sample.function(*xs)
    # The translation is the same whether or not MLX then fuses it, which float32 shows for every sample.
    spares = dtype == "bfloat16" and not TRIES_ALL
    with find_device(device).sparing_the_compiler() if spares else nullcontext():
        check(device, both, normal(*like.shape, dtype=like.dtype), *xs)


@pytest.mark.parametrize("sample", list(SAMPLES.values())[::4], ids=list(SAMPLES)[::4])
def test_eagerly(device, sample):
    xs = sample.draw(dtype="float32")
    got, wanted = sample.function(*[x.to(device) for x in xs]), sample.function(*xs)
    assert got.device == device
    assert_close(got, wanted, 64 * eps("float32") * max(np.abs(wanted.numpy()).max(), 1))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", [{}, {"empty": True}, {"long": True}, {"bounds": {"s": 19, "t": 5}}], ids=str)
def test_generated_programs(device, kind, seed):
    program, rng = RandomProgram(Random(f"{kind}{seed}"), 8, **kind), np.random.default_rng(seed)
    function = program.function()
    compiled = el.jit(function, donate_argnums=range(seed % 2), dynamic=program.bounds, device=device)
    for sizes in [program.bounds, dict.fromkeys(program.bounds, 1)][: 1 + bool(program.bounds)]:
        tensors = [el.tensor(x.draw(rng, sizes)) for x in program.inputs]
        wanted = el.trace(function, *tensors, dynamic=program.bounds)(*tensors)
        for node, got, reference in zip(
            program.outputs, compiled(*[x.to(device) for x in tensors]), wanted, strict=True
        ):
            assert_close(got, reference, node.error, f"{node} at {sizes} in\n{program}")


@pytest.mark.parametrize("dtype", ["int32", "int64", "float16", "float32", "float64"])
def test_edge_values(device, dtype):
    if dtype.startswith("int"):
        values = [0, 1, -1, 2, -2, 7, -7, np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        values = [0, -0.0, 1, -1, 0.1, 2.5, -2.5, 7, -7, np.inf, -np.inf, np.nan]
    a, b = (el.tensor(x, dtype=dtype) for x in np.meshgrid(np.array(values, dtype), np.array(values, dtype)))

    def f(a, b):
        casts = [a.astype(name) for name in ("bool", "int32", "int64", "bfloat16", "float16")]
        exact = a // b, a % b, a * b, a - b, abs(a), el.sign(a), el.maximum(a, b), el.minimum(a, b), a < b, a <= b
        return *casts, *exact, a.max(1), a.argmax(1), el.top_k(a, len(values))[1], a ** el.clip(b, -2, 7)

    check(device, f, a, b, places=4)


def test_float_functions_at_their_edges(device):
    x = el.tensor([0, 1e-30, -1e-4, 0.5, -1, 20, -87, 100, -200, np.inf, -np.inf, np.nan])
    for function in (el.exp, el.log, el.log1p, el.sqrt, el.rsqrt, el.tanh, el.erf, el.sin, el.cos, nn.sigmoid):
        np.testing.assert_allclose(function(x.to(device)), function(x), rtol=2e-6, atol=2e-6, err_msg=str(function))


def test_top_k_of_rows_along_two_axes(device):
    """A kernel of this form crashes NVRTC unless its loop's range is hidden."""
    check(device, lambda x: el.top_k(x, 7), normal(30, 9, 33))


def test_random_numbers_are_the_host_s(device):
    check(
        device,
        lambda key: (el.random.split(key, 5), el.random.uniform(key, (3, 50))),
        el.random.key(-7 % 2**63),
        places=0,
    )


def test_long_rows_and_long_columns(device):
    def f(x, ties):
        sums = (
            x.sum(0),
            x.sum(1),
            x.sum(),
            x.cumsum(1),
            nn.softmax(x),
            nn.layer_norm(x, None, None),
            nn.rms_norm(x, None),
        )
        return (
            *sums,
            ties.argmax(1),
            (ties > 2).any(1),
            el.top_k(ties, 5),
            el.top_k(ties, 90),
            el.top_k(ties > 2, 7),
            el.top_k(ties > 2, 90),
        )

    check(device, f, normal(40, 700), el.tensor(whole_numbers(RNG, 3, 300)))


@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("float32", "bfloat16"), ("float16",) * 2, ("float64",) * 2], ids=str
)
def test_products_in_every_layout(device, dtypes):
    def f(a, b):
        x, w = a[0, 0], b[0, 0]
        strided = x[::-1] @ w, x[:, ::2] @ w[::2, ::3], w.T @ x.T, a[0, ::-1] @ w, a.transpose(0, 2, 1, 3) @ w
        return a @ b, a @ w, a[0] @ b[:2, 0], x[:1] @ w, el.maximum(x @ w + 1, x @ b[1, 0]), x[:, :0] @ w[:0], *strided

    a, b = (
        el.tensor(whole_numbers(RNG, *shape), dtype=own) for shape, own in zip([(1, 2, 7, 41), (3, 1, 41, 9)], dtypes)
    )
    check(device, f, a, b, places=0)


def with_gradients(q, k, v, seed, **options):
    output, pull = el.vjp(lambda *qkv: nn.attention(*qkv, **options), q, k, v)
    return output, pull(seed)


@pytest.mark.parametrize(
    "attend",
    [with_gradients, lambda q, k, v, _, **options: nn.attention(q, k, v, **options)],
    ids=["both ways", "forward"],
)
@pytest.mark.parametrize(("queries", "keys", "dim", "value_dim"), [(1, 70, 8, 8), (37, 45, 70, 140)])
def test_attention(device, attend, queries, keys, dim, value_dim):
    q, k, v = normal(2, 2, queries, dim), normal(2, 1, keys, dim), normal(2, 1, keys, value_dim)
    seed, seen = normal(2, 2, queries, value_dim), RNG.random((2, queries, keys)) < 0.5
    seen[0, 0] = False
    for mask in (seen, np.where(seen, normal(*seen.shape), -np.inf).astype(np.float32)):
        check(device, lambda mask, *rest: attend(*rest, mask=mask), mask, q, k, v, seed)
    segments = (np.arange(keys, dtype=np.int32) // 20)[None]
    check(device, lambda segments, *rest: attend(*rest, segments=segments), segments, q, k, v, seed)
    lengths = np.array([keys, 30])
    k, v = (el.where(np.arange(keys)[:, None] < lengths[:, None, None, None], x, np.nan) for x in (k, v))
    check(device, lambda lengths, *rest: attend(*rest, causal=True, kv_length=lengths), lengths, q, k, v, seed)
    sinks = np.array([1.5, -np.inf], np.float32)
    for options in ({"window": 5}, {"window": 20, "causal": True, "softcap": 1.5, "sinks": sinks}):
        check(device, lambda lengths, *rest, o=options: attend(*rest, kv_length=lengths, **o), lengths, q, k, v, seed)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_on_slices_of_one_projection(device, causal):
    def f(x, w):
        fused = x @ w
        q, k, v = (fused[..., i * 128 : (i + 1) * 128].reshape(2, 9, 2, 64).transpose(0, 2, 1, 3) for i in range(3))
        return nn.attention(q, k, v, causal=causal)

    check(device, f, normal(2, 9, 16), normal(16, 3 * 128) / 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_at_any_positions(device, interleaved):
    def f(x, start, frequencies):
        tables = [
            start[:, None] + el.arange(5, dtype="int32"),
            el.maximum(start, 0)[:, None] + el.arange(5, dtype="int32"),
        ]
        angles = [positions.astype("float32")[:, :, None, None] * frequencies for positions in tables]
        return [nn.rope(x, el.cos(angle), el.sin(angle), interleaved) for angle in angles]

    check(device, f, normal(2, 5, 3, 10), el.tensor([-3, 11], dtype="int32"), el.tensor([1, 0.3, 0.01, 0]))
