"""Integers of every width, and the elementwise functions at their special values, on each device."""

import pytest

import einloom as el
from tests.support.integers import check_integer_operations


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "uint64"])
def test_integers(device, dtype):
    check_integer_operations(dtype, el.jit, device)
