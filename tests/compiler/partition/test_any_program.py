"""Whatever axes of whatever program are split, its values and gradients stay the same."""

import os
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import einloom as el
from einloom._selftest.samples.table import SAMPLES
from tests.support.compiled import assert_close
from tests.support.random_programs import RandomProgram
from tests.support.sharding import check_sharded_program, interpreted_in_shards

_HUNT = int(os.environ.get("EINLOOM_TEST_PROGRAMS", "0"))


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_every_primitive_along_every_axis_with_both_derivatives(sample):
    def f(*named):
        xs = tuple(x.unnamed() for x in named)
        result, back = el.vjp(sample.function, *xs)
        return result, *back(el.cos(result)), el.jvp(sample.function, xs, xs)[1]

    xs = [x.named(*[f"{i}.{axis}" for axis in range(x.ndim)]) for i, x in enumerate(sample.draw())]
    names, wanted = [name for x in xs for name in x.names or ()], f(*xs)
    for number, chosen in enumerate([*[[name] for name in names], names, names[::-2]]):
        for got, reference in zip(interpreted_in_shards(f, xs, chosen, 2 + number % 4), wanted, strict=True):
            assert_close(got, reference, 1e-10, f"splitting {chosen}")


@pytest.mark.parametrize("shards", [1, 2, 3, 4, 5])
@settings(
    max_examples=_HUNT or 12,
    derandomize=not _HUNT,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 2**64))
def test_generated_programs_compiled(shards, seed):
    random = Random(f"{shards} {seed}")
    options = random.choice([{}, {}, {"empty": True}, {"long": True}, {"bounds": {"s": 9}}])
    check_sharded_program(RandomProgram(random, random.choice((3, 5, 8)), **options), shards)


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(shards=st.integers(1, 5), heads=st.integers(1, 4), group=st.integers(1, 3), mlp=st.integers(1, 9))
def test_a_stack_of_transformer_blocks_and_its_gradients(shards, heads, group, mlp):
    def block(x, p):
        q, k, v = (el.contract(x, p[name], "embed") for name in "qkv")
        mixed = el.nn.attention(q, k.rename(seq="key"), v.rename(seq="key"), causal=True)
        x = el.nn.layer_norm(x + el.contract(mixed, p["o"], ("heads", "group", "dim")), None, None, "embed")
        return x + el.contract(el.nn.silu(el.contract(x, p["up"], "embed")), p["down"], "mlp"), None

    def loss(layers, table, ids):
        x = el.scan(el.checkpoint(block), el.take(table, ids, "vocab"), layers)[0]
        return el.nn.cross_entropy(el.contract(x, table, "embed"), ids, "vocab")

    def normal(**sizes):
        return el.tensor(rng.standard_normal(tuple(sizes.values())) / 2, tuple(sizes))

    rng = np.random.default_rng(0)
    layers = {name: normal(layer=2, heads=heads, group=group, dim=4, embed=6) for name in "qo"}
    layers |= {name: normal(layer=2, embed=6, heads=heads, dim=4) for name in "kv"}
    layers |= {"up": normal(layer=2, mlp=mlp, embed=6), "down": normal(layer=2, embed=6, mlp=mlp)}
    arguments = layers, normal(vocab=7, embed=6), el.tensor(rng.integers(0, 7, 5), ("seq",))
    f = el.value_and_grad(loss, (0, 1))
    got = el.jit(f, shard=dict.fromkeys(["heads", "mlp", "vocab"], shards))(*arguments)
    el.tree.map(lambda a, b: assert_close(a, b, 1e-10), got, f(*arguments))
