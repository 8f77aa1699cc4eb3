"""Counter-based random numbers: the same draws on any number of threads."""

from einloom._random import categorical, key, normal, split, uniform

__all__ = ["categorical", "key", "normal", "split", "uniform"]
