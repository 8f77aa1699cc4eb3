"""The samples of the grouped contraction."""

import numpy as np

from einloom._ops.grouped import GroupedContract
from tests.support.pages import apply
from tests.support.sample import on, wide


def grouped_contract(*operands):
    return apply(GroupedContract(), *operands)


GROUPED_SAMPLES = {
    "grouped product": on(
        lambda x, w: grouped_contract(wide(x), w, np.array([1, -1, 0])).astype(x.dtype), (3, 5), (2, 5, 4)
    ),
}
