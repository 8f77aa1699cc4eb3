import pytest

import einloom as el


def repeat(x, times=1, shift=0, *, mode="add"):
    for _ in range(times):
        x = x + x if mode == "add" else x * x
    return x + shift


@pytest.mark.parametrize(
    "options", [{"static_argnames": ("times", "mode")}, {"static_argnums": 1, "static_argnames": "mode"}]
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_static_argument_comes_by_position_by_keyword_or_not_at_all(options, nested):
    f = el.jit(repeat, **options)

    def calls(x):
        return [f(x), f(x, 2), f(x, times=2), f(x, shift=1, times=3), f(x, 2, 1, mode="square"), f(times=0, x=x)]

    assert [y.item() for y in (el.jit(calls) if nested else calls)(3)] == [6, 12, 12, 25, 82, 3]


def test_only_a_new_static_value_is_traced_again():
    f, counts = el.jit(lambda x, **options: x * options["by"] + options["plus"], static_argnames=["by"]), []
    for by, plus in [(2, 0), (2, 1), (2.0, 1), (3, 1), (2, 5)]:
        before = el.stats().traces
        assert f(5, by=by, plus=plus).item() == 5 * by + plus
        counts.append(el.stats().traces - before)
    assert counts == [1, 0, 1, 1, 0]


def test_names_are_found_through_other_transforms_and_for_positional_parameters():
    assert el.jit(el.grad(repeat), static_argnames="times")(1.0, 3).item() == 8
    assert el.jit(lambda n, /, x: x + el.arange(n), static_argnames="n")(2, 5).numpy().tolist() == [5, 6]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: el.jit(repeat, static_argnames="time"), r"\"time\", which is no parameter.*'times'"),
        (lambda: el.jit(repeat, static_argnames=1), "must be a string"),
        (lambda: el.jit(repeat, static_argnames="mode")(1, mode=["add"]), "hashable.*'mode' is a list"),
        (lambda: el.jit(repeat, static_argnames="times")(1, el.tensor(2)), "hashable.*'times' is a Tensor"),
        (lambda: el.jit(repeat, donate_argnums=1, static_argnames="times")(1, 2), "both static and donated"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(el.Error, match=message):
        call()
