"""Branches, loops and debugging, which Python drives on a device."""

import pytest
from numpy.testing import assert_array_equal

import einloom as el
from tests.support.control_programs import PRINTED, PROGRAMS, assert_trees_close, draw, in_python, noisy


@pytest.mark.parametrize("name", ["swapping", "updating"])
def test_branches_and_loops(device, name):
    program = PROGRAMS[name]
    compiled = el.jit(lambda *row: program(el, *row), donate_argnums=1)
    for seed in (0, 3, 4):
        n, x, w = draw(seed, "float32")
        wanted, resident = in_python(program)(n, x, w), w.to(device)
        got = compiled(n, x.to(device), resident)
        assert {own.device for own in got} == {device}
        assert_trees_close(got, wanted, 1e-5)
        assert_array_equal(resident, w)
    assert_trees_close(program(el, n, x.to(device), resident), wanted, 1e-5)


def test_only_the_taken_branch_can_fail(device):
    def f(x, indices):
        return el.scan(lambda total, i: (total + el.cond(i < 3, lambda: x[i], lambda: 0), None), 0.0, indices)[0]

    compiled, x = el.jit(f, device=device), el.tensor([1.0, 2.0, 4.0])
    assert compiled(x, el.tensor([2, 9, 0])).item() == 5
    with pytest.raises(IndexError, match="-7 is out of range"):
        compiled(x, el.tensor([2, -7, 0]))


def test_prints(device, capsys):
    x = el.tensor([1.0, 2.0], device=device)
    for f in (noisy, el.jit(noisy), el.jit(lambda x: noisy(x) is None or None)):
        f(x)
        assert capsys.readouterr().out.splitlines() == PRINTED


def test_a_nan_is_traced_to_its_operation(device):
    def f(x):
        return el.cond(x[0] > 0, el.log, el.exp, x) + 1

    for run in (f, el.jit(f, donate_argnums=0)):
        with el.debug.check_nans(), pytest.raises(FloatingPointError, match=r"(?s)^log made a NaN.*test_control\.py"):
            run(el.tensor([1.0, -1.0], device=device))
