"""Linear algebra."""

from einloom._tensor.norms import vector_norm
from einloom._tensor.spellings import suggest_names as _suggest_names

__all__ = ["vector_norm"]

_suggest_names(__name__)
