"""The gated delta rule and the short convolution as users call them."""

import numpy as np
import pytest

import einloom as el
from einloom import nn
from tests.support.compiled import assert_close
from tests.support.recurrences import delta_operands, named, plain_delta_rule, plain_short_conv

RNG = np.random.default_rng(0)
eagerly_and_compiled = pytest.mark.parametrize("prepare", [lambda f: f, el.jit], ids=["eagerly", "compiled"])


def _gradients(*operands):
    return el.vjp(nn.gated_delta_rule, *operands)[1](el.cos(operands[2]))


@eagerly_and_compiled
def test_axes_go_by_name_and_are_shared_where_they_are_missing(prepare):
    q, k, v, log_decay, beta = delta_operands(RNG, 37, 2, 3, 5, 4)
    k, beta = k[:, :1].repeat(2, 1), np.full_like(beta, 0.5)
    f = prepare(lambda *xs: nn.gated_delta_rule(*xs, 0.5, axis="time", dim="d", value_dim="d"))
    got = f(
        el.tensor(q.T, ("d", "heads", "time")),
        el.tensor(k[:, 0], ("time", "d")),
        el.tensor(v.transpose(2, 3, 0, 1), ("group", "d", "time", "heads")),
        el.tensor(log_decay.T, ("group", "heads", "time")),
    )
    assert got.names == ("group", "d", "time", "heads")
    assert_close(got, plain_delta_rule(q, k, v, log_decay, beta).transpose(2, 3, 0, 1).astype(np.float32), 1e-6)


@eagerly_and_compiled
def test_a_decay_of_minus_infinity_parts_two_sequences(prepare):
    operands = delta_operands(RNG, 50)
    operands[3][20] = -np.inf
    f = prepare(lambda *xs: (nn.gated_delta_rule(*xs), *_gradients(*xs)))
    for got, *parts in zip(*(f(*named(*(x[part] for x in operands))) for part in np.s_[:, :20, 20:])):
        assert_close(got, np.concatenate(parts), 2e-6)


@eagerly_and_compiled
def test_a_strong_decay_costs_no_digits_of_its_own_gradient_or_of_the_tokens_after_it(prepare):
    operands = delta_operands(RNG, 50)
    operands[3][[3, 30]], operands[3][40] = -30, -1e4
    f = prepare(lambda *xs: (nn.gated_delta_rule(*xs), *_gradients(*xs)))
    got, exact = f(*named(*operands)), f(*named(*(x.astype(np.float64) for x in operands)))
    for pair in zip(got, exact):
        assert_close(pair[0], pair[1].astype("float32"), 2e-6)
    scaled = [x[4].numpy()[[3, 30]].astype(np.float64) * np.exp(30) for x in (got, exact)]
    assert np.abs(scaled[1]).min() > 1e-4
    assert_close(*scaled, 2e-6)


def test_a_key_that_repeats_does_not_make_a_chunk_blow_up():
    q, k, v, log_decay, beta = delta_operands(RNG, 64, strength=0)
    operands = q, k[:1].repeat(64, 0), v, log_decay, np.ones_like(beta)
    assert_close(nn.gated_delta_rule(*named(*operands)), plain_delta_rule(*operands).astype(np.float32), 2e-6)


def test_the_compiled_gradient_keeps_no_states():
    operands = named(*delta_operands(RNG, 256, dim=32, value_dim=32))
    # The cotangent, and those of q and k before they are summed over the group.
    assert el.compile(el.trace(_gradients, *operands)).arena_bytes <= 3 * operands[2].numpy().nbytes


def test_forward_mode_along_a_dynamic_axis():
    def slope(*operands):
        return el.jvp(nn.gated_delta_rule, operands, operands)[1]

    f = el.jit(slope, dynamic={"seq": 1 << 18})
    for tokens in (1, 32, 70):
        operands = named(*delta_operands(RNG, tokens))
        assert_close(f(*operands), slope(*operands), 4e-6)


def test_one_head_whose_widths_are_dynamic():
    def both(*operands):
        return nn.gated_delta_rule(*operands), _gradients(*operands)

    f = el.jit(both, dynamic={"seq": 100, "dim": 100, "value_dim": 100})
    for tokens, dim, value_dim in ((1, 1, 1), (20, 19, 75)):
        operands = named(*delta_operands(RNG, tokens, 1, 1, dim, value_dim))
        alone = [x.sum([name for name in x.names if name in ("key_heads", "group")]) for x in operands]
        el.tree.map(lambda a, b: assert_close(a, b, 1e-5), f(*alone), both(*alone))


def test_the_caller_gets_subnormal_numbers_back():
    tiny = np.float32([1e-40])
    _, after = el.jit(lambda x, *xs: (_gradients(*xs), x * 2))(tiny, *named(*delta_operands(RNG, 3)))
    assert after.numpy().view(np.int32) == (tiny * 2).view(np.int32) == 2 * tiny.view(np.int32)


def test_shards_by_heads():
    def f(q, k, v, log_decay, beta, weight):
        return _gradients(q, k, nn.short_conv(v, weight), log_decay, beta)

    operands = *named(*delta_operands(RNG, 9, heads=3)), el.tensor(RNG.random((3, 4), np.float32), ("key_heads", "tap"))
    el.tree.map(lambda a, b: assert_close(a, b, 4e-6), el.jit(f, shard={"key_heads": 2})(*operands), f(*operands))


@pytest.mark.parametrize("taps", [1, 4])
def test_a_convolution_of_fewer_or_more_tokens_than_taps(taps):
    f, weight = el.jit(nn.short_conv, dynamic={"seq": 1 << 18}), RNG.standard_normal((5, taps), np.float32)
    for tokens in (1, 3, 20):
        x = RNG.standard_normal((tokens, 5), np.float32)
        got = f(el.tensor(x.T, ("channels", "seq")), el.tensor(weight.T, ("tap", "channels")))
        assert_close(got, plain_short_conv(x, weight).T.astype(np.float32), 2e-6)


@eagerly_and_compiled
@pytest.mark.parametrize("empty", ["seq", "key_heads", "dim", "value_dim"])
def test_empty_axes(prepare, empty):
    sizes = {"seq": 3, "key_heads": 2, "dim": 4, "value_dim": 5} | {empty: 0}
    axes = ("seq", "dim"), ("seq", "key_heads", "value_dim")
    q, v = (el.ones([sizes[name] for name in names], names=names) for names in axes)
    got = prepare(lambda q, v: nn.short_conv(nn.gated_delta_rule(q, q, v, 0, 1), el.ones(2, names="tap")))(q, v)
    assert_close(got, np.zeros(v.shape, np.float32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v, *rest: nn.gated_delta_rule(q, k, v.unnamed(), *rest), r"name its axes"),
        (lambda *xs: nn.gated_delta_rule(*xs, axis="time"), r'v\[.*has no axis "time".*pass axis='),
        (lambda *xs: nn.gated_delta_rule(*xs, value_dim="seq"), "must differ"),
        (lambda *xs: nn.gated_delta_rule(*xs, dim="group"), "only as its value_dim"),
        (lambda q, k, *rest: nn.gated_delta_rule(q, k.rename(dim="d"), *rest), r'k\[.*has no axis "dim"'),
        (lambda q, k, *rest: nn.gated_delta_rule(q, el.concat([k, k], "dim"), *rest), 'disagree on "dim"'),
        (lambda q, k, v, g, _: nn.gated_delta_rule(q, k, v, g, v), 'beta.*lacks the axis "value_dim"'),
        (lambda q, *_: nn.short_conv(q, el.ones(3, names="width")), "pass tap="),
        (lambda q, *_: nn.short_conv(q, el.ones(0, names="tap")), "at least one"),
        (lambda q, *_: nn.short_conv(q, el.ones((2, 3), names=("tap", "seq"))), '"seq" of .* is no channel'),
        (lambda q, *_: nn.short_conv(q, el.ones((2, 3), names=("tap", "dim"))), 'disagree on "dim"'),
    ],
)
def test_operands_that_do_not_fit(call, message):
    with pytest.raises(el.ShapeError, match=message):
        call(*named(*delta_operands(RNG, 3)))
