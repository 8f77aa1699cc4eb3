"""What attention's `score=` means, what it combines with, and what it refuses."""

import math

import numpy as np
import pytest

import einloom as el
from einloom import nn
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from tests.compiler.lowering.test_plans import arena_bytes, operations, steps
from tests.support.compiled import Checked, assert_close, check
from tests.support.score_functions import VARIANTS, normal, operands, plain, with_gradients

Q, K, V, SEED = operands(9, 12)
SLOPES, TABLE = el.tensor(normal(4)), el.tensor(normal(5, 4))
CACHED = {"causal": True, "window": 5, "kv_length": np.array([12, 7])}


def relative(s, at, slopes=SLOPES, table=TABLE):
    """The table has an entry only for the distances that `CACHED` lets a query see."""
    back = at.query - at.key
    return s * slopes[at.head] + table[back, at.head] - 0.1 * back * at.batch


def leaves(tree):
    return el.tree.flatten(tree)[0]


def assert_all_close(got, wanted, tolerance=2e-5):
    for own, expected in zip(leaves(got), leaves(wanted), strict=True):
        assert_close(own, expected, tolerance)


def by_name(q, k, v, order=("seq", "group", "batch", "kv_heads", "dim")):
    q = el.tensor(q.reshape(2, 2, 2, *q.shape[2:]), ("batch", "kv_heads", "group", "seq", "dim"))
    return q.transpose(*order), *(el.tensor(x, ("batch", "kv_heads", "key", "dim")) for x in (k, v))


def by_position(x):
    return x.transpose("batch", "kv_heads", "group", "seq", "dim").numpy().reshape(2, 4, x.sizes["seq"], -1)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("options", [{}, {**CACHED, "softcap": 2.0}], ids=["whole", "cached"])
def test_the_plain_formula(name, options):
    variant = VARIANTS[name]
    got = nn.attention(Q, K, V, score=variant.bound(el, list(map(el.tensor, variant.learnt))), **options)
    with np.errstate(invalid="ignore"):
        wanted = plain(np, Q, K, V, variant.bound(np, variant.learnt), **options)
    assert_close(got, wanted.astype(np.float32), 1e-5)


def test_it_comes_after_the_cap_and_before_the_mask_and_the_sinks():
    bias, sinks = normal(4, 9, 12), normal(4)
    got = nn.attention(Q, K, V, bias, softcap=1.0, sinks=sinks, score=lambda s, at: 3 * s)
    assert_close(got, nn.attention(Q, K, V, bias, scale=3 / math.sqrt(8), softcap=3.0, sinks=sinks), 1e-5)


def test_named_axes_in_any_order_count_heads_alike():
    wanted = nn.attention(Q, K, V, score=relative, **CACHED)
    options = CACHED | {"kv_length": el.tensor([12, 7], "batch")}
    assert_close(by_position(nn.attention(*by_name(Q, K, V), score=relative, **options)), wanted, 1e-6)

    slopes = SLOPES.reshape(2, 2).named("kv_heads", "group")
    got = nn.attention(*by_name(Q, K, V), score=lambda s, at: s * slopes[{name: at[name] for name in slopes.names}])
    assert_close(by_position(got), nn.attention(Q, K, V, score=lambda s, at: s * SLOPES[at.head]), 1e-6)


def test_absent_axes_count_as_0_and_several_batch_axes_as_one():
    def score(s, at):
        return s * (1 + at.batch + at.head)

    assert_close(nn.attention(Q[0, 0], K[0, 0], V[0, 0], score=score), nn.attention(Q[0, 0], K[0, 0], V[0, 0]), 1e-6)
    q, k, v = normal(3, 2, 3, 2, 4, 5)
    merged = nn.attention(*(x.reshape(6, 2, 4, 5) for x in (q, k, v)), score=score)
    assert_close(nn.attention(q, k, v, score=score), merged.reshape(q.shape), 1e-6)


def test_a_row_with_nothing_left_gives_zeros_and_finite_gradients():
    def score(xp, s, at, gain):
        return s * gain + el.log(el.where(at.query == 5, 0.0, gain * (at.key % 2)))

    output, gradients = check(with_gradients(score), Q, K, V, SEED, np.array(0.5, np.float32), tolerance=1e-5)
    assert not output.numpy()[:, :, 2].any() and output.numpy()[:, :, 3].all()
    assert all(np.isfinite(x).all() for x in gradients)


@pytest.mark.parametrize("run", [lambda f: f, el.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "score", [relative, lambda s, at: s + el.checkpoint(lambda back: TABLE[back, 0])(at.query - at.key)]
)
def test_an_index_raises_only_where_the_query_sees_the_key(run, score):
    def attend(window):
        return run(lambda q: nn.attention(q, K, V, score=score, **CACHED | {"window": window}))(Q)

    assert np.isfinite(attend(5)).all()
    with pytest.raises(el.Error, match=r"5 is out of range for an index into axis 0 of \[5, 4\]"):
        attend(6)


def test_vmap_over_what_it_closes_over():
    def loss(slopes, table):
        return (nn.attention(Q, K, V, score=lambda s, at: relative(s, at, slopes, table), **CACHED) * SEED).sum()

    gradient, slopes, tables = el.grad(loss, argnums=(0, 1)), normal(3, 4), normal(3, 5, 4)
    wanted = [el.stack(own) for own in zip(*map(gradient, slopes, tables))]
    assert_all_close(el.jit(el.vmap(gradient))(slopes, tables), wanted)


@pytest.mark.parametrize("axis", ["kv_heads", "group", "seq"])
def test_positions_stay_global_across_shards(axis):
    f = with_gradients(lambda xp, *given: relative(*given), causal=True, window=5)
    q, k, v = by_name(Q, K, normal(*K.shape))
    arguments = q, k, v, q * 0.5, SLOPES, TABLE
    assert_all_close(el.jit(f, shard={axis: 2})(*arguments), f(*arguments))


def test_a_table_of_dynamic_size():
    def score(xp, s, at, pairs, by_key):
        return s + pairs[at.key, at.query] + by_key[at.key - at.query]

    checked = Checked(with_gradients(score), 2e-5, dynamic={"seq": 40, "key": 40})
    for length in (1, 23):
        q, k, v = by_name(*operands(length, length, 5)[:3])
        checked(q, k, v, q, el.tensor(normal(length, length), ("key", "seq")), el.tensor(normal(length), "key"))


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_nothing_to_attend(queries, keys):
    f = with_gradients(lambda xp, *given: relative(*given), causal=True, window=5)
    assert not any(x.numpy().any() for x in leaves(check(f, *operands(queries, keys), SLOPES, TABLE)))


def test_the_layers_of_a_scan_under_a_checkpoint():
    def layer(x, table):
        return nn.attention(x, x, x, causal=True, window=5, score=lambda s, at: relative(s, at, table=table)), None

    def scanned(x, tables):
        return el.scan(el.checkpoint(layer), x, tables)[0].sum()

    def unrolled(x, tables):
        return layer(layer(x, tables[0])[0], tables[1])[0].sum()

    tables = normal(2, 5, 4)
    assert_all_close(el.jit(el.grad(scanned, (0, 1)))(Q, tables), el.grad(unrolled, (0, 1))(Q, tables), 2e-4)


def test_bfloat16_scores_are_float32():
    def score(xp, s, at, slopes, table):
        assert s.dtype == "float32"
        return relative(s, at, slopes, table)

    f = with_gradients(score, **CACHED)
    narrow = [el.tensor(x).astype("bfloat16") for x in (Q, K, V, SEED, SLOPES, TABLE)]
    wide = [x.astype("float32") for x in narrow]
    for got in (el.jit(f)(*narrow), el.jit(el.with_precision(f, "bfloat16"))(*wide)):
        for own, wanted in zip(leaves(got), leaves(f(*wide)), strict=True):
            assert np.linalg.norm(own.astype("float32") - wanted) < 0.02 * np.linalg.norm(wanted)


def test_any_operation_may_prepare_what_it_reads():
    """The composites, too, are fine where they are elementwise."""
    features = el.tensor(normal(12, 6))

    def score(xp, s, at, features):
        of_key = nn.softmax(features[at.key]).max()
        waves = el.cos((at.query - at.key) * features[0]).sum()
        return el.checkpoint(nn.softplus)(s) * el.stop_gradient(s) + of_key * waves

    def by_hand(xp, s, at, features):
        waves = sum(el.cos((at.query - at.key) * features[0, i]) for i in range(6))
        return el.log1p(el.exp(s)) * el.stop_gradient(s) + nn.softmax(features).max(-1)[at.key] * waves

    arguments = Q, K, V, SEED, features
    assert_all_close(el.jit(with_gradients(score))(*arguments), with_gradients(by_hand)(*arguments), 1e-4)


def test_elementwise_composites_keep_their_own_slopes():
    """The formula of `asinh` goes through `abs`, which would make the slope at 0 zero."""

    def score(xp, s, at, shift):
        return el.asinh(s + shift) + el.logaddexp(s, at.key - at.query)

    def by_hand(xp, s, at, shift):
        x = s + shift
        return el.log(x + el.sqrt(x * x + 1)) + el.log(el.exp(s) + el.exp(at.key - at.query))

    arguments = Q * (np.arange(9) % 2).astype(np.float32)[:, None], K, V, SEED, np.array(0, np.float32)
    assert_all_close(el.jit(with_gradients(score))(*arguments), with_gradients(by_hand)(*arguments))


def test_layers_share_a_kernel_and_store_no_scores():
    def loss(x, *tables):
        for table in tables:
            x = nn.attention(x, x, x, causal=True, window=5, score=lambda s, at, t=table: relative(s, at, table=t))
        return (x * x).sum()

    f, shapes = el.grad(loss, argnums=(0, 1, 2, 3)), [(1, 4, 2048, 4), *[(5, 4)] * 3]
    kernels = [step.work for step in steps(f, *shapes) if isinstance(step.work, AttentionKernel)]
    assert len(kernels) == 6 and len(set(map(repr, kernels))) == 2
    assert arena_bytes(f, *shapes) < 2048 * 2048 * 4 / 8


def test_equal_functions_are_one_operation_and_different_ones_are_not():
    def f(q, k, v):
        return [nn.attention(q, k, v, score=lambda s, at, gain=gain: s * gain) for gain in (2.0, 2.0, 3.0)]

    assert operations(f, Q.shape, K.shape, V.shape).count("attention") == 2


@el.custom_jvp
def straight_through(x):
    return el.floor(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda s, at: s - s.max(), "must be elementwise, but it applies reduce"),
        (lambda s, at: nn.softmax(s), "must be elementwise, but it applies softmax"),
        (lambda s, at: s.cumsum(), "must be elementwise"),
        (lambda s, at: s + TABLE[at.query % 5] @ TABLE[at.key % 5], "must be elementwise, but it applies contract"),
        (lambda s, at: straight_through(s), "no custom derivative"),
        (lambda s, at: s if at.key < at.query else -s, "where"),
        (lambda s, at: s + at["heads"], "q has no named axes"),
    ],
)
def test_what_is_refused_at_its_own_line(score, message):
    line = f"test_score_functions.py:{score.__code__.co_firstlineno}"
    with pytest.raises(el.Error, match=f"(?s){message}.*{line}"):
        nn.attention(Q, K, V, score=score)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (SLOPES, "must be a function"),
        (lambda s, at: s + SLOPES, r"one score into \[4\].*slopes\[at.head\]"),
        (lambda s, at: at.key < at.query, "returned a boolean"),
        (lambda s, at: None, "must return a tensor"),
        (lambda s, at: s + SLOPES.numpy()[at.head], "el.tensor"),
    ],
)
def test_what_is_refused_at_the_call(score, message):
    with pytest.raises(el.Error, match=f"(?s){message}.*test_score_functions.py"):
        nn.attention(Q, K, V, score=score)


def test_axes_of_unknown_names_are_not_guessed():
    q, k, v = (x.rename(kv_heads="h", batch="b") for x in by_name(Q, K, V))
    for score in (lambda s, at: s * at.head, lambda s, at: s * at.batch):
        with pytest.raises(el.Error, match=r'use at\["name"\]'):
            nn.attention(q, k, v, score=score)
