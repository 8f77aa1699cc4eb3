"""Grouped products of seeded sizes, where a read or write past any buffer ends the process."""

import numpy as np
import pytest

import einloom as el
from einloom._storage.block_table import FORMATS
from tests.hardening.test_guard_pages import guards  # noqa: F401
from tests.support.experts import (
    assert_rows_stand_alone,
    block_stack,
    by_expert,
    check_blocks_of_experts,
    check_floats,
    float_stack,
)
from tests.support.quantised import lossless


@pytest.mark.parametrize("seed", range(16))
def test_floats_and_their_gradients(seed):
    check_floats(np.random.default_rng(seed))


@pytest.mark.parametrize("format_", FORMATS)
def test_a_block_format(format_, monkeypatch):
    rng = np.random.default_rng(FORMATS[format_].ggml_type)
    check_blocks_of_experts(rng, format_)
    assert_rows_stand_alone(rng, block_stack(rng, format_, 5, 40, 1280), monkeypatch)


@pytest.mark.parametrize("group", [3, 2**62])
def test_a_group_that_is_too_large_is_an_error(group):
    rng = np.random.default_rng(0)
    groups = el.tensor([[0, -(2**63)], [group, 2]], ("m", "choice"))
    for stack in (float_stack(rng, 3, 64, 32), block_stack(rng, "q8_0", 3, 64, 32)):
        with pytest.raises(IndexError, match=f"{group} is out of range"):
            el.jit(by_expert)(lossless(rng, 2, 32), stack, groups)
