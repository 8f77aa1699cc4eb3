"""Integers of every width, and the elementwise functions at their special values, on each device."""

import pytest

import einloom as el
from tests.support.integers import check_integer_operations
from tests.support.numbers import eagerly
from tests.support.special_values import check_special_values


def with_fewest_kernels(device):
    """Each kernel takes a run of the C++ compiler. MLX needs none eagerly, and the samples cover its compiling."""
    return eagerly if device == "mlx" else el.jit


@pytest.mark.parametrize("dtype", ["int8", "uint64"])
def test_integers(device, dtype):
    check_integer_operations(dtype, with_fewest_kernels(device), device)


def test_special_values(device):
    check_special_values("float32", with_fewest_kernels(device), device)
