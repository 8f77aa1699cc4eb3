"""The arguments and results of `classify`, `rerank` and `embed`. Their numbers are checked in tests/parity."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.encoders import TEXTS, change_json, write_classifier, write_model


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return el.models.load(write_classifier(tmp_path_factory.mktemp("reranker")))


def test_a_tuple_is_a_pair_and_a_list_gives_a_list(reranker):
    ((label, score),) = reranker.classify(("a", "b"))
    assert (label, score) == ("LABEL_0", pytest.approx(reranker.rerank("a", ["b"])[0], abs=1e-6))
    both = reranker.classify(["a", "b"])
    assert [len(labels) for labels in both] == [1, 1] and both[1][0][1] == pytest.approx(reranker.classify("b")[0][1])
    assert reranker.classify([]) == [] and reranker.rerank("a", []).shape == (0,)


def test_a_score_does_not_depend_on_its_neighbours_and_nothing_recompiles(reranker):
    alone = np.concatenate([reranker.rerank("the", [text]) for text in TEXTS])
    compiled = el.stats().traces
    assert_allclose(reranker.rerank("the", iter(TEXTS * 10)), np.tile(alone, 10), atol=1e-5)
    assert el.stats().traces == compiled


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.rerank("a", "b"), "a list of documents, not str"),
        (lambda model: model.rerank(["a"], ["b"]), "query must be a string"),
        (lambda model: model.rerank("a", ["b", None]), "one of the documents is None"),
        (lambda model: model.rerank("\ud800", ["b"]), "the query: the text is not valid Unicode"),
        (lambda model: model.rerank("a", ["b", "\ud800"]), r"documents\[1\]: the text is not valid Unicode"),
        (lambda model: model.classify(("a", "b", "c")), "a tuple of two"),
        (lambda model: model.classify([5]), "not 5"),
        (lambda model: model.classify({"text": "a"}), "a tuple of two"),
        (lambda model: model.classify("a", top=0), "top must be"),
        (lambda model: model.embed("a", prompt_name="qeury"), "no prompt called 'qeury'; choose among query, document"),
        (lambda model: model.embed("a", prompt_name=1), "prompt_name must be"),
        (lambda model: model.embed("a", normalize="yes"), "normalize must be"),
    ],
)
def test_bad_arguments(reranker, call, message):
    with pytest.raises(el.Error, match=message):
        call(reranker)


def test_a_model_says_why_it_cannot_rerank(tmp_path):
    plain = el.models.load(write_model(tmp_path / "plain", "bert"))
    with pytest.raises(el.CheckpointError, match="no head to classify with: its config names no"):
        plain.classify([])
    with pytest.raises(el.CheckpointError, match="has 3 labels"):
        el.models.load(write_classifier(tmp_path / "three", labels=3)).rerank("a", ["b"])
    own = change_json(write_classifier(tmp_path / "own") / "config.json", sbert_ce_default_activation_function="my.F")
    with pytest.raises(el.CheckpointError, match="sbert_ce_default_activation_function"):
        el.models.load(own).rerank("a", ["b"])


def test_scores_that_are_not_finite_are_an_error(reranker):
    broken = reranker.with_params({name: weight * np.nan for name, weight in reranker.params.items()})
    with pytest.raises(el.Error, match="not finite"):
        broken.rerank("a", ["b"])


def test_vocab_txt_stands_in_for_tokenizer_json_and_is_saved(tmp_path):
    folder = write_model(tmp_path / "model", "distilbert")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    (folder / "vocab.txt").write_bytes(b"[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\nloom\r\n##s\r\n")
    for target in (tmp_path / "saved", folder):
        el.models.load(folder).save(target)
        assert el.models.load(target).tokenizer.encode("Looms? [MASK]") == [2, 5, 6, 1, 4, 3]
