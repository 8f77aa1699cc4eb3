"""Adapters that `finetune` wrote at commit 78639ad, each with its base and what that version computed from them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.adapters import RELEASED


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gpt2"])
def test_an_adapter_of_the_first_release_gives_the_same_results(tmp_path, family):
    folder = RELEASED / family
    released = el.load(folder / "results.safetensors")
    ids, wanted = released["ids"], released["logits"].numpy()
    assert np.abs(el.models.load(folder / "base").logits(ids).numpy() - wanted).max() > 0.1

    model = el.models.load(folder / "base", adapter=folder / "adapter")
    assert_allclose(model.logits(ids), wanted, atol=1e-5)
    # Programs, and the checkpoints of runs, know the factors by these names.
    assert sorted(model.params) == released["params"]

    model.save(tmp_path / "merged")
    assert_allclose(el.models.load(tmp_path / "merged").logits(ids), wanted, atol=1e-5)
    model._adapter.save(tmp_path / "again", model._params)
    assert_allclose(el.models.load(folder / "base", adapter=tmp_path / "again").logits(ids), wanted, atol=1e-5)
