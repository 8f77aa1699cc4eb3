import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import einloom as el
from einloom import parallel
from tests.support.compiled import assert_close, whole_numbers

RNG = np.random.default_rng(0)
REMAINDERS = st.sampled_from(["spread", "last"])


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(0, 50), st.integers(1, 9), REMAINDERS)
def test_split_covers_everything_in_order_with_the_extras_last(total, shards, remainder):
    spans = parallel.split(total, shards, remainder)
    sizes = list(map(len, spans))
    assert [i for span in spans for i in span] == list(range(total)) and len(spans) == shards
    assert sizes == sorted(sizes) and sizes[0] == total // shards
    assert sizes[-1] <= sizes[0] + 1 if remainder == "spread" else set(sizes[:-1]) <= {sizes[0]}


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    mode=st.sampled_from(["column", "row"]),
    shards=st.integers(1, 5),
    shape=st.sampled_from([(10, 7), (3, 2), (130, 67)]),
    leading=st.sampled_from([(), (5,), (2, 3)]),
    biased=st.booleans(),
    remainder=REMAINDERS,
)
def test_a_layer_and_its_shards(mode, shards, shape, leading, biased, remainder):
    weight, x = whole_numbers(RNG, *shape), whole_numbers(RNG, *leading, shape[1])
    bias = whole_numbers(RNG, shape[0]) + 9 if biased else None
    wanted = x @ weight.T + (bias if biased else 0)
    layer = getattr(parallel, f"{mode}_parallel")(weight, bias, shards=shards, remainder=remainder)
    parts = [shard(x) for shard in layer.shards]
    assert_close(layer(x), wanted)
    assert_close((parallel.all_gather if mode == "column" else parallel.all_reduce)(parts), wanted)
    spans = parallel.split(shape[mode == "row"], shards, remainder)
    assert [(shard.index, shard.span) for shard in layer.shards] == list(enumerate(spans))
    assert [shard.out_features for shard in layer.shards] == [part.shape[-1] for part in parts]
    assert sum(shard.nbytes for shard in layer.shards) == weight.nbytes + (bias.nbytes if biased else 0)


def test_all_shards_run_in_one_wave_of_one_call():
    layer, x = parallel.column_parallel(whole_numbers(RNG, 1000, 64), shards=3), whole_numbers(RNG, 4, 64)
    layer(x)
    calls = el.stats().native_calls
    layer(x)
    assert el.stats().native_calls == calls + 1
    (program,) = layer._all_shards._programs.values()
    (variant,) = program.compiled._compiled._variants.values()
    products = [step for step in variant.table.plan.steps if type(step.work).__name__ == "ProductKernel"]
    assert [step.waits for step in products] == [True, False, False]


def test_names_and_gradients_pass_through_layers():
    up, down = el.tensor(whole_numbers(RNG, 5, 4), ("mlp", "embed")), whole_numbers(RNG, 4, 5)
    first, second = parallel.column_parallel(up, shards=2), parallel.row_parallel(down, shards=3)
    x = el.tensor(whole_numbers(RNG, 4, 3), ("embed", "seq"))
    assert first(x).names == ("seq", "mlp")
    gradient = el.grad(lambda x: parallel.all_reduce([shard(first(x)) for shard in second.shards]).sum())(x)
    assert_array_equal(gradient.numpy()[:, 0], (down @ up.numpy()).sum(0))


def test_sixteen_bit_parts_are_rounded_once():
    assert parallel.all_reduce([el.full((), n, "bfloat16") for n in (256, 1, 1)]).item() == 258


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: parallel.split(10, 0), "number of shards"),
        (lambda: parallel.split(-1, 2), "0 or more"),
        (lambda: parallel.split(10, 2, "first"), "remainder"),
        (lambda: parallel.row_parallel(np.ones((2, 3)), shards=1.5), "number of shards"),
        (lambda: parallel.row_parallel(np.ones((2, 3)), np.ones(3), 2), r"bias \[out\]"),
        (lambda: parallel.column_parallel(np.ones(3), shards=2), r"\[out, in\]"),
        (lambda: parallel.row_parallel(np.ones((2, 3)), shards=2).shards[0](np.ones(4)), r"\[\.\.\., 3\]"),
        (lambda: parallel.all_reduce([]), "got none"),
        (lambda: parallel.all_reduce([np.ones(2), np.ones(1)]), "alike"),
        (lambda: parallel.all_gather([np.ones((2, 2)), np.ones((3, 2))]), "only along"),
    ],
)
def test_misuse_is_explained(call, cause):
    with pytest.raises(el.Error, match=cause):
        call()
