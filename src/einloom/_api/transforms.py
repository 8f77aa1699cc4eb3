"""More of the names that `einloom` offers: transforms."""

# mypy: implicit-reexport
