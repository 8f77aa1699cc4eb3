"""Counter-based random numbers: the same draws on any number of threads."""

from einloom._random import categorical, fold_in, key, normal, permutation, randint, split, uniform

__all__ = ["categorical", "fold_in", "key", "normal", "permutation", "randint", "split", "uniform"]
