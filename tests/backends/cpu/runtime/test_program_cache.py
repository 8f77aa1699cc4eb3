"""A cached program runs without the compiler, and only ever in place of one that would be the same."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import einloom as el
from einloom._backends import disk_cache
from einloom._backends.cpu.runtime import planner
from einloom._selftest.samples.table import SAMPLES
from tests.support.checkpoints import write_checkpoint
from tests.support.compiled import assert_close, whole_numbers

RNG = np.random.default_rng(0)
ANSWER = """
import json, sys
import einloom as el
out = el.models.load(sys.argv[1], quantize=sys.argv[2] or None).generate([5, 6, 7], max_tokens=6, logprobs=0)
print(json.dumps([out.tokens, out.logprobs.tolist(), "einloom._compiler.pipeline" in sys.modules]))
"""


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The graphs that reach the compiler. Programs are cached in a folder of the test's own."""
    graphs, optimised, path_of = [], planner.optimised, disk_cache.path_of

    def with_own_programs(key, kind="kernels"):
        return tmp_path / path_of(key).name if kind == "programs" else path_of(key, kind)

    monkeypatch.setattr(disk_cache, "path_of", with_own_programs)
    monkeypatch.setattr(planner, "optimised", lambda graph: graphs.append(graph) or optimised(graph))
    return graphs


@pytest.mark.parametrize("quantize", ["", "q4_0"])
def test_a_later_process_gives_the_same_bits_without_the_compiler(quantize, tmp_path):
    folder = write_checkpoint(tmp_path)

    def answer(seed):
        command, environment = [sys.executable, "-c", ANSWER, folder, quantize], os.environ | {"PYTHONHASHSEED": seed}
        return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)

    (*first, _), (*second, has_compiler) = answer("1"), answer("2")
    assert second == first and not has_compiler


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in el.tree.flatten(tree)[0]]


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_every_primitive_comes_back_from_the_cache_with_the_same_bits(sample, compilations, tmp_path):
    arguments = sample.draw(dtype="float32")
    compiled = el.jit(sample.function)(*arguments)
    was_stored, before = any(tmp_path.iterdir()), len(compilations)
    assert bits(el.jit(sample.function)(*arguments)) == bits(compiled)
    assert (len(compilations) == before) == was_stored


TWINS = {
    "a number": (lambda x: x * 2, lambda x: x * 3),
    "the sign of a zero": (lambda x: x * 0.0, lambda x: x * -0.0),
    "a small constant": (lambda x: x + np.ones(4, np.float32), lambda x: x + np.arange(4, dtype=np.float32)),
    "an operation": (el.sin, el.cos),
    "a formula": (el.sinh, el.cosh),
    "the order of operands": (lambda x: x - el.exp(x), lambda x: el.exp(x) - x),
    "the order of results": (lambda x: (x + 1, x * 5), lambda x: (x + 1, x * 5)[::-1]),
    "an axis": (lambda x: x.sum(0), lambda x: x.sum(1)),
    "a dtype": (lambda x: (x / 3).astype("float16") * 1, lambda x: (x / 3).astype("bfloat16") * 1),
    "a parameter": tuple(lambda x, eps=eps: el.nn.rms_norm(x, el.ones(4), eps=eps) for eps in (1e-5, 0.5)),
    "a loop's body": tuple(lambda x, n=n: el.scan(lambda c, row: (c * n + row, c), x[0], x) for n in (2, 3)),
    "a branch": tuple(lambda x, n=n: el.cond(x.sum() > -99, lambda: x.cumsum(0) + n, lambda: x) for n in (2, 3)),
}


@pytest.mark.parametrize("difference", TWINS)
def test_graphs_that_differ_in_anything_have_their_own_entries(difference, compilations):
    x = el.tensor(RNG.normal(size=(4, 4)).astype(np.float32))
    compiled = [el.jit(function)(x) for function in TWINS[difference]]
    cached = [el.jit(function)(x) for function in TWINS[difference]]
    assert len(compilations) == 2 and bits(compiled[0]) != bits(compiled[1])
    assert bits(cached) == bits(compiled)
    for function, result in zip(TWINS[difference], cached):
        el.tree.map(partial(assert_close, tolerance=1e-5), result, function(x))


def test_donation_and_bounds_are_part_of_the_key(compilations):
    for options in ({}, {"donate_argnums": 0}, {"dynamic": {"seq": 8}}, {"dynamic": {"seq": 9}}) * 2:
        x = el.tensor(np.arange(5, dtype=np.float32), ("seq",))
        assert_close(el.jit(lambda x: x + 1, **options)(x), np.arange(1, 6, dtype=np.float32))
        if "donate_argnums" not in options:
            assert_close(x, np.arange(5, dtype=np.float32))
    assert len(compilations) == 4


@pytest.mark.parametrize("quantised", [False, True])
def test_large_constants_are_the_callers_own(quantised, compilations):
    def product_with(*weights):
        return lambda x: [el.contract(x, w, "k") for w in weights]

    def weight():
        w = el.tensor(whole_numbers(RNG, 256, 64), ("n", "k"))
        return el.quantize(w, "q8_0", axis="k") if quantised else w

    x, shared = el.tensor(whole_numbers(RNG, 2, 64), ("m", "k")), weight()
    cases = [(weight(), weight()), (weight(), weight()), (shared, shared), (weight(), weight())]
    compilations.clear()
    for weights in cases:
        function = product_with(*weights)
        el.tree.map(partial(assert_close, tolerance=1e-4 * quantised), el.jit(function)(x), function(x))
    assert len(compilations) == 2


def test_a_constant_that_another_program_has_packed_in_its_own_way_is_still_read_rightly(compilations):
    x, y = whole_numbers(RNG, 2, 128), whole_numbers(RNG, 2, 256)
    for is_packed_first in (False, True):
        values = whole_numbers(RNG, 128, 256)
        w = el.tensor(values)
        if is_packed_first:
            assert_close(el.jit(lambda y, w: y @ w.T)(y, w), y @ values.T)
        assert_close(el.jit(lambda x, w=w: x @ w)(x), x @ values)


def test_an_error_quotes_the_line_of_the_function_that_runs(compilations):
    def one(x, i):
        return x[i]

    def other(x, i):
        return x[i]

    for function in (one, other):
        with pytest.raises(IndexError, match=rf"test_program_cache\.py:{function.__code__.co_firstlineno + 1}$"):
            el.jit(function)(np.ones(3), np.array([7]))
    assert len(compilations) == 1


def test_a_program_with_a_users_rule_or_a_print_is_compiled_each_time(compilations, capsys):
    def printing(x):
        el.debug.print("{}", x)
        return x

    double = el.custom_jvp(lambda x: x * 2)
    double.defjvp(lambda primals, tangents: (primals[0] * 2, tangents[0] * 2))
    for _ in range(2):
        assert el.jit(double)(1.0).item() == 2 and el.jit(printing)(1.0).item() == 1
    assert len(compilations) == 4 and capsys.readouterr().out == "1.0\n1.0\n"


def test_a_damaged_entry_is_compiled_again(compilations, tmp_path):
    assert el.jit(el.exp)(0.0).item() == 1
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-5])
    assert [el.jit(el.exp)(0.0).item() for _ in range(2)] == [1, 1] and len(compilations) == 2
