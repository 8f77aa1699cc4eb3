"""The families in examples/, as a user would run them."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom.families import _registered
from tests.support.families import DECODERS, family_folder, inputs_of, peer_output, torch, transformers, write_family

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("family", DECODERS)
def test_a_built_in_family_passes_the_checks_on_a_users(family):
    model = el.models.load(family_folder(family))
    el.families.register(
        model.config.model_type, type("Mine", (type(model._architecture.family),), {"__module__": "mine"})
    )
    assert list(el.models.load(family_folder(family)).params) == list(model.params)


def test_gemma2_with_its_caps_whole_and_in_the_engine(tmp_path):
    caps = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
    folder, ids = write_family(tmp_path, "gemma3", "Gemma2ForCausalLM", **caps), inputs_of("gemma3")
    with pytest.raises(el.CheckpointError, match='model_type = "gemma2"'):
        el.models.load(folder)
    _registered.register_from(EXAMPLES / "gemma2_family.py")
    # Only this form of Transformers' attention applies the cap.
    peer = transformers.Gemma2ForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model, wanted = el.models.load(folder), peer_output(peer.requires_grad_(False), ids)
    assert_allclose(model.logits(ids), wanted, atol=1e-4)
    assert_allclose(model.score(ids[0]), wanted[0].log_softmax(-1)[range(36), ids[0, 1:]], atol=1e-4)
