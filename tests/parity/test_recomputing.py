"""Recomputing the blocks of families with experts, recurrences and shared keys, whose checkpoints need Transformers."""

import pytest

import einloom as el
from tests.support.families import family_folder
from tests.support.recomputing import arena_bytes, assert_same_gradients


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_the_gradients_are_the_same_in_a_smaller_arena(family):
    model = el.models.load(family_folder(family))._with_new_adapter(8, 16, ("all-linear",), seed=0)
    assert_same_gradients(model)
    assert arena_bytes(model, 1024, recomputes=True) < 0.8 * arena_bytes(model, 1024, recomputes=False)
