"""More of the names that `einloom` offers: control."""

# mypy: implicit-reexport
# ruff: noqa: F401
from einloom._transforms.control_flow import cond, while_loop
