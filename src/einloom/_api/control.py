"""More of the names that `einloom` offers: control."""

# mypy: implicit-reexport
