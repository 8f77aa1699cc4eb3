"""Stacks of matrices, and seeded checks of the kernels that multiply by them."""

import numpy as np

import einloom as el
from einloom._storage.block_table import FORMATS
from tests.support.compiled import Checked, assert_close, assert_same_bits, whole_numbers
from tests.support.quantised import lossless, random_blocks


def by_expert(x, w, groups):
    return el.grouped_contract(x, w, groups, "k")


def uneven_groups(rng, tokens, choices, experts):
    """The first experts get most rows, some get none, and some rows have no expert."""
    groups = (rng.random((tokens, choices)) ** 3 * experts).astype(int)
    return el.tensor(np.where(rng.random(groups.shape) < 0.1, -1, groups), ("m", "choice"))


def float_stack(rng, experts, n, k, dtype="float32", outputs_first=True):
    sizes = {"expert": experts, "n": n, "k": k} if outputs_first else {"expert": experts, "k": k, "n": n}
    return el.tensor(whole_numbers(rng, *sizes.values(), dtype=dtype), tuple(sizes))


def block_stack(rng, format_, experts, n, k, outputs_first=True):
    stack = random_blocks(rng, format_, experts * n, k).split_axis("n", expert=experts, n=n)
    return stack if outputs_first else stack.transpose("expert", "k", "n")


def assert_near_reference(got, x, stack, groups):
    """To what two orders of adding in float32 may differ by."""
    largest_sum = np.abs(x.numpy()).sum(-1).max() * np.abs(stack.numpy()).max()
    assert_close(got, by_expert(x, stack, groups), 4 * np.finfo(np.float32).eps * largest_sum)


def assert_rows_stand_alone(rng, stack, monkeypatch):
    """With few or many rows for an expert, and on other threads, a row's result has the same bits."""
    x = el.tensor(rng.standard_normal((700, stack.sizes["k"]), np.float32), ("m", "k"))
    groups = uneven_groups(rng, 700, 2, stack.sizes["expert"])
    whole = el.jit(by_expert, dynamic={"m": 700})(x, stack, groups)
    assert_near_reference(whole, x, stack, groups)
    monkeypatch.setenv("EINLOOM_THREADS", "3")
    f = el.jit(by_expert, dynamic={"m": 700})
    for m in (1, 2, 5, 13, 60):
        assert_same_bits(f(x[-m:], stack, groups[-m:]), whole[-m:], f"{m} rows")


def with_both_gradients(x, w, groups, cotangent):
    y, pull_back = el.vjp(lambda x, w: by_expert(x, w, groups), x, w)
    return y, pull_back(cotangent)


def check_floats(rng):
    experts, choices = int(rng.choice([1, 3, 9])), int(rng.choice([1, 2, 3]))
    n, k = int(rng.choice([1, 5, 32, 64, 75, 320])), int(rng.choice([1, 7, 64, 131, 900]))
    stack = float_stack(rng, experts, n, k, rng.choice(["float32", "bfloat16", "float16"]), rng.random() < 0.5)
    shared, precision = rng.random() < 0.5, rng.choice(["float32", "bfloat16"])
    functions = [Checked(el.with_precision(f, precision), dynamic={"m": 700}) for f in (by_expert, with_both_gradients)]
    for tokens in (1, int(rng.integers(2, 30)), int(rng.integers(30, 700))):
        x = el.tensor(whole_numbers(rng, tokens, choices, k), ("m", "choice", "k"))
        arguments = x[{"choice": 0}] if shared else x, stack, uneven_groups(rng, tokens, choices, experts)
        functions[0](*arguments)
        functions[1](*arguments, el.tensor(whole_numbers(rng, tokens, choices, n), ("m", "choice", "n")))


def check_blocks_of_experts(rng, format_):
    experts, n, k = int(rng.choice([1, 3, 9])), int(rng.choice([1, 21, 64, 300])), FORMATS[format_].block
    stack = block_stack(rng, format_, experts, n, k * int(rng.integers(1, 6)), rng.random() < 0.5)
    f = el.jit(by_expert, dynamic={"m": 400})
    for tokens in (1, int(rng.integers(2, 30)), int(rng.integers(30, 400))):
        arguments = lossless(rng, tokens, stack.sizes["k"]), stack, uneven_groups(rng, tokens, 2, experts)
        assert_near_reference(f(*arguments), *arguments)
