"""What to tell a user whose record has no layout that the method reads."""

from __future__ import annotations

from einloom._errors import DataError
from einloom._training.data.fields import Fields


def unknown_layout(fields: Fields, needs: str) -> DataError:
    fields.require_named(fields.named)
    return DataError(f"a record needs {needs}, but this one has {fields.columns}; name others with --column FIELD=NAME")
