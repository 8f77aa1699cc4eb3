import pytest

import einloom as el


@pytest.mark.parametrize("transform", [el.grad, el.jacfwd, el.jacrev])
def test_argnums_from_an_iterator_serve_every_call(transform):
    slopes = transform(lambda a, b: a * b, argnums=iter([0, 1]))
    for _ in range(2):
        assert [slope.item() for slope in slopes(3.0, 5.0)] == [5, 3]
