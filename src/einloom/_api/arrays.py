"""More of the names that `einloom` offers: arrays."""

# mypy: implicit-reexport
# ruff: noqa: F401
from einloom._tensor.constants import (
    bfloat16,
    bool,
    e,
    float16,
    float32,
    float64,
    inf,
    int8,
    int16,
    int32,
    int64,
    nan,
    newaxis,
    pi,
    uint8,
    uint16,
    uint32,
    uint64,
)
from einloom._tensor.contraction import tensordot, vecdot
from einloom._tensor.converting import asarray, astype, from_dlpack
from einloom._tensor.creation import empty, empty_like, full_like, linspace, meshgrid, tril, triu
from einloom._tensor.datatypes import can_cast, finfo, iinfo, isdtype, result_type
from einloom._tensor.rearranging import (
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    repeat,
    roll,
    squeeze,
    tile,
    unstack,
)
from einloom._tensor.searching import isin, searchsorted
from einloom._tensor.sets import nonzero, unique_all, unique_counts, unique_inverse, unique_values
from einloom._tensor.shaping import broadcast_arrays, broadcast_shapes
from einloom._tensor.statistics import argmin, count_nonzero, cumulative_prod, cumulative_sum, diff, prod, std
