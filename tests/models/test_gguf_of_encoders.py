"""Saving as GGUF a model that has a language model's family, but another head or none."""

import numpy as np
import pytest

import einloom as el
from tests.support.checkpoints import CONFIG, random_weights, write_checkpoint


def body_weights():
    return {name: weight for name, weight in random_weights().items() if name != "lm_head.weight"}


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_classifier_is_refused_and_nothing_is_written(tmp_path, is_tied):
    weights = body_weights() | {"score.weight": np.ones((2, CONFIG["hidden_size"]), np.float32)}
    changes = {"architectures": ["LlamaForSequenceClassification"], "tie_word_embeddings": is_tied}
    write_checkpoint(tmp_path / "model", weights, **changes)
    with pytest.raises(el.CheckpointError, match=r"cannot be written as GGUF: it is a classifier.*to a folder"):
        el.models.load(tmp_path / "model").save(tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_embedder_is_written_with_a_warning_that_it_cannot_generate(tmp_path):
    write_checkpoint(tmp_path / "model", body_weights(), architectures=["LlamaModel"], tie_word_embeddings=False)
    embedder = el.models.load(tmp_path / "model")
    with pytest.warns(UserWarning, match=r"predicts no tokens.*only for embeddings"):
        embedder.save(tmp_path / "model.gguf")
    written = el.models.load(tmp_path / "model.gguf").params
    for name, weight in embedder.params.items():
        np.testing.assert_array_equal(written[name].astype("float32").numpy(), weight.astype("float32").numpy())
