import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from einloom._ir import extents
from einloom._ir.extents import Symbol, evaluate, exact_quotient, lower_bound, symbol, upper_bound

BOUNDS = {"s": 7, "t": 4}
S, T = (symbol(*pair) for pair in BOUNDS.items())
POINTS = [(s, t) for s in range(1, 8) for t in range(1, 5)]
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (extents.maximum, max),
    (extents.minimum, min),
    (lambda a, b: a // extents.maximum(b, 1), lambda a, b: a // max(b, 1)),
]

# An extent, and its value at each of the points.
leaves = st.sampled_from([(S, [s for s, _ in POINTS]), (T, [t for _, t in POINTS])])
leaves |= st.integers(-5, 5).map(lambda n: (n, [n] * len(POINTS)))


def _combined(parts):
    return st.builds(
        lambda f, a, b: (f[0](a[0], b[0]), [*map(f[1], a[1], b[1])]), st.sampled_from(OPERATIONS), parts, parts
    )


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.recursive(leaves, _combined, max_leaves=6))
def test_symbolic_arithmetic_agrees_with_integers_and_stays_in_its_bounds(case):
    extent, values = case
    assert [evaluate(extent, {Symbol("s", 7): s, Symbol("t", 4): t}) for s, t in POINTS] == values
    assert lower_bound(extent) <= min(values) and max(values) <= upper_bound(extent)


def test_equal_polynomials_compare_equal():
    assert (S - 1 + 1, (S + T) * (S - T), S * 6 // 3, S - S) == (S, S * S - T * T, 2 * S, 0)
    assert (exact_quotient(S * T + S, T + 1), exact_quotient(S, 2)) == (S, None)


def test_a_product_of_sliced_extents_is_known_not_to_be_negative():
    sliced = [S - 1, T - 1, 7 - S, T // 2, extents.minimum(S, 3), extents.minimum(T, 2) - 1, extents.maximum(S - 4, 0)]
    for factors in itertools.combinations_with_replacement(sliced, 3):
        assert lower_bound(extents.product(factors)) >= 0, factors
