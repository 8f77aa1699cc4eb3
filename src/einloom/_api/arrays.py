"""More of the names that `einloom` offers: arrays."""

# mypy: implicit-reexport
