"""The samples of array functions."""

from __future__ import annotations

import einloom as el
from einloom._selftest.samples.sample import on

ARRAY_SAMPLES = {
    "prod and cumulative_prod": on(lambda x: el.cumulative_prod(x, axis=1) + el.prod(x, axis=0), (2, 3)),
    "vector_norm": on(lambda x: el.linalg.vector_norm(x, 1), (2, 3)),
}
