import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el

VECTOR = el.spec("float32", (3,))
X, Y, SEED = np.float32([1, 2, 3]), np.float32([4, 5, 7]), np.float32([1, 10, 100])


def operations(program):
    return [operation.primitive.name for operation in program._graph.operations]


def test_linearize_appends_tangents_in_the_order_of_wrt():
    linear = el.linearize(el.trace(lambda x, y: (x * y, x), VECTOR, VECTOR), wrt=(1, 0))
    product, same, of_product, of_same = linear.program(X, Y, SEED, -SEED)
    assert linear.wrt == (1, 0)
    assert_array_equal([product, same, of_product, of_same], [X * Y, X, X * SEED - Y * SEED, -SEED])
    assert_array_equal(el.pullback(linear)(X, Y, SEED, SEED), [X * SEED, Y * SEED + SEED])


@pytest.mark.parametrize("run", [lambda program: program, el.compile])
def test_fan_out_adds_up_and_an_unused_input_gets_zeros(run):
    linear = el.linearize(el.trace(lambda x, y: (x + x * x, x, x), VECTOR, VECTOR), wrt=(0, 1))
    *outputs, of_x, of_y = run(el.pullback(linear, keep_primal_outputs=True))(X, Y, SEED, SEED, SEED)
    assert_array_equal(outputs, [X + X * X, X, X])
    assert_array_equal([of_x, of_y], [(3 + 2 * X) * SEED, 0 * Y])


def test_only_the_needed_primals_are_replayed():
    linear = el.linearize(el.trace(lambda x, y: el.exp(x) + el.tanh(y), VECTOR, VECTOR), wrt=(0,))
    assert operations(el.pullback(linear)) == ["exp", "scale"]
    assert "tanh" in operations(el.pullback(linear, keep_primal_outputs=True))


def test_names_and_dynamic_axes_survive():
    specs = el.spec("float32", seq=2, k=4), el.spec("float32", n=3, k=4)
    program = el.trace(lambda x, w: el.contract(x, w, "k"), *specs, dynamic={"seq": 9})
    back = el.pullback(el.linearize(program, wrt=(0, 1)))
    assert [spec.names for spec in back.outputs] == [("seq", "k"), ("n", "k")]
    for run in (back, el.compile(back)):
        of_x, of_w = run(*[np.ones(shape, np.float32) for shape in ((5, 4), (3, 4), (5, 3))])
        assert_array_equal(of_x, np.full((5, 4), 3))
        assert_array_equal(of_w, np.full((3, 4), 5))


def test_an_integer_output_takes_a_seed_that_counts_for_nothing():
    back = el.pullback(el.linearize(el.trace(lambda x: (x.argmax(), x * 2), VECTOR), wrt=(0,)))
    assert_array_equal(back(X, np.int64(5), SEED)[0], 2 * SEED)


def test_a_pullback_is_a_program_that_can_be_pulled_back():
    first = el.pullback(el.linearize(el.trace(lambda x: x**3, VECTOR), wrt=(0,)))
    second = el.pullback(el.linearize(first, wrt=(0,)))
    assert_allclose(second(X, np.ones(3, np.float32), SEED)[0], 6 * X * SEED)


@pytest.mark.parametrize(
    ("name", "rule"), [("exp", el.exp), ("multiply", lambda t: t * t), ("divide", lambda t: 1 / t)]
)
def test_transposing_something_non_linear_names_it_and_its_line(name, rule):
    f = el.custom_jvp(lambda x: x)
    line = inspect.currentframe().f_lineno + 1
    f.defjvp(lambda primals, tangents: (primals[0], rule(tangents[0])))
    line = line if rule is el.exp else rule.__code__.co_firstlineno
    linear = el.linearize(el.trace(f, VECTOR), wrt=(0,))
    with pytest.raises(el.DifferentiationError, match=rf"(?s){name}.*test_linear_programs.py:{line}$"):
        el.pullback(linear)


def test_a_rewrite_tells_generated_from_replayed_operations():
    seen = []
    program = el.trace(lambda x: el.sin(x) * x, VECTOR)
    linear = el.linearize(program, (0,), rewrite=lambda op: seen.append((op.name, op.generated)))
    assert [name for name, generated in seen if not generated] == ["sin", "multiply"]
    assert {name for name, generated in seen if generated} == {"cos", "scale", "add"}
    seen.clear()
    el.pullback(linear, rewrite=lambda op: seen.append((op.name, op.generated)))
    assert {("sin", False), ("scale", True), ("add", True)} <= set(seen) and ("sin", True) not in seen


def test_a_rewrite_sees_constants_and_replaces_operations():
    def drop_zero_terms(op):
        if op.generated and op.name == "scale" and op.is_zero(1):
            return el.zeros_like(op.operands[0])
        if op.name == "add" and op.is_zero(0):
            return op.operands[1]
        constants.extend(c.tolist() for i in range(len(op.operands)) if (c := op.constant(i)) is not None)

    constants, program = [], el.trace(lambda x: x * 0.0 + x * Y, VECTOR)
    plain, rewritten = (el.linearize(program, (0,), rewrite=rule) for rule in (None, drop_zero_terms))
    assert operations(rewritten.program).count("scale") == operations(plain.program).count("scale") - 1
    assert_array_equal(rewritten.program(X, SEED), plain.program(X, SEED))
    assert Y.tolist() in constants


def test_a_rewrite_of_the_wrong_shape_is_refused():
    with pytest.raises(el.ShapeError, match="rewrite of exp"):
        el.linearize(el.trace(el.exp, VECTOR), (0,), rewrite=lambda op: el.zeros(4))


@pytest.mark.parametrize("wrt", [(2,), (0, 0), (1,)])
def test_wrt_must_list_distinct_float_inputs(wrt):
    with pytest.raises(el.Error, match="wrt"):
        el.linearize(el.trace(lambda x, n: x * n, VECTOR, el.spec("int32", (3,))), wrt)
