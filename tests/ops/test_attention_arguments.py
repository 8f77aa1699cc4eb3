"""How attention takes its window, its cap and its sinks."""

import numpy as np
import pytest

import einloom as el
from einloom import nn
from tests.support.compiled import assert_close, assert_same_bits, check

RNG = np.random.default_rng(0)
Q, K, V = (RNG.standard_normal((heads, 5, 4), np.float32) for heads in (6, 2, 2))
NAMED = (
    el.tensor(Q.reshape(2, 3, 5, 4), ("kv_heads", "group", "seq", "dim")),
    *(el.tensor(x, ("kv_heads", "key", "dim")) for x in (K, V)),
)


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_of_one_gives_each_query_its_own_value(causal):
    got = check(lambda *qkv: nn.attention(*qkv, causal=causal, window=np.int64(1)), Q, K, V, tolerance=1e-6)
    assert_close(got, V.repeat(3, 0), 1e-6)


def test_a_window_that_hides_nothing_changes_nothing():
    assert_same_bits(nn.attention(Q, K, V, window=10**30), nn.attention(Q, K, V))


@pytest.mark.parametrize("axes", [("kv_heads", "group"), ("group", "kv_heads"), ("kv_heads",), ("group",)])
def test_named_sinks_may_have_any_of_the_head_axes(axes):
    sinks = el.tensor(RNG.standard_normal([NAMED[0].sizes[axis] for axis in axes], np.float32), axes)
    of_each = (el.zeros_like(NAMED[0][{"seq": 0, "dim": 0}]) + sinks).numpy().reshape(6)
    got = nn.attention(*NAMED, sinks=sinks).numpy().reshape(Q.shape)
    assert_close(got, nn.attention(Q, K, V, sinks=of_each), 1e-6)


@pytest.mark.parametrize("queries", [1, 5])
def test_infinite_sinks_take_all_or_nothing(queries):
    q, sinks = Q[:, :queries], np.resize(np.float32([np.inf, -np.inf]), 6)
    got = check(lambda q, sinks: nn.attention(q, K, V, sinks=sinks), q, sinks, tolerance=1e-6).numpy()
    assert not got[::2].any()
    assert_close(got[1::2], nn.attention(q, K, V).numpy()[1::2], 1e-6)


@pytest.mark.parametrize(
    ("operands", "options", "kind", "message"),
    [
        ((Q, K, V), {"window": 0}, ValueError, "at least 1, not 0"),
        ((Q, K, V), {"window": 2.0}, TypeError, "window must be a Python int"),
        ((Q, K, V), {"window": True}, TypeError, "window must be a Python int"),
        ((Q, K, V), {"window": el.tensor(2)}, TypeError, "not a tensor"),
        *[((Q, K, V), {"softcap": cap}, ValueError, "None for no cap") for cap in (0, -1, np.inf, np.nan, 10**400)],
        ((Q, K, V), {"softcap": "50"}, TypeError, "softcap must be a Python number"),
        ((Q, K, V), {"sinks": np.zeros(2)}, ValueError, "sinks.*does not broadcast"),
        ((Q, K, V), {"sinks": np.ones(6, bool)}, TypeError, "must be logits"),
        (NAMED, {"sinks": np.zeros(6)}, ValueError, "sinks"),
        (NAMED, {"sinks": el.tensor(np.zeros(5), "seq")}, ValueError, 'no axis "seq"'),
        (NAMED, {"sinks": el.tensor(np.zeros(6), "heads")}, ValueError, 'lacks the axis "heads"'),
    ],
)
def test_bad_arguments_are_named(operands, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        nn.attention(*operands, **options)
    assert isinstance(caught.value, el.Error)
