"""More of the names that `einloom` offers: elementwise."""

# mypy: implicit-reexport
