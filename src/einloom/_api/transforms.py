"""More of the names that `einloom` offers: transforms."""

# mypy: implicit-reexport
# ruff: noqa: F401
from einloom._transforms.jacobians import hessian, jacfwd, jacrev
