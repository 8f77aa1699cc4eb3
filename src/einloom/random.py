"""Counter-based random numbers: the same draws on any number of threads."""

from einloom._random import categorical, fold_in, key, normal, permutation, randint, split, uniform
from einloom._tensor.spellings import suggest_names as _suggest_names

__all__ = ["categorical", "fold_in", "key", "normal", "permutation", "randint", "split", "uniform"]

_suggest_names(__name__)
