from huggingface_hub import hf_hub_download

import einloom as el
from tests.formats.test_hub import hub  # noqa: F401
from tests.support.checkpoints import write_json
from tests.support.families import copy_of


def test_an_encoder_that_transformers_cached_still_gets_its_pooling_and_then_needs_no_request(hub):  # noqa: F811
    (copy_of("bert", hub.folder) / "1_Pooling").mkdir()
    write_json(hub.folder / "1_Pooling" / "config.json", {"pooling_mode": ["cls", "max"]})
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("acme/tiny", name)
    assert el.models.load("acme/tiny").embed("a").shape == (256,)
    hub.requests.clear()
    assert el.models.load("acme/tiny").embed("a").shape == (256,) and hub.requests == []
