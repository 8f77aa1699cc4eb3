"""Trees of tensors: dicts, lists, tuples, named tuples, dataclasses and None, nested in any way."""

from einloom._trees import flatten, unflatten
from einloom._trees import map_trees as map

__all__ = ["flatten", "map", "unflatten"]
