"""More of the names that `einloom` offers: elementwise."""

# mypy: implicit-reexport
# ruff: noqa: F401
from einloom._tensor.arithmetic import bitwise_left_shift, bitwise_right_shift
