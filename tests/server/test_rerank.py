"""/v1/rerank, and language models that also read whole texts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._server.jobs import ReadingJob
from tests.support.encoders import TEXTS, write_classifier, write_decoder_embedder, write_modules
from tests.support.ranks import MPIEXEC
from tests.support.serving import eventually, serve_command, serving

DOCUMENTS = TEXTS * 6


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    writers = {"ranker": write_classifier, "embedder": write_decoder_embedder}
    return {name: el.models.load(write(tmp_path_factory.mktemp(name))) for name, write in writers.items()}


@pytest.fixture(scope="module")
def site(models):
    with serving(models) as site:
        yield site


def results(site, **asked):
    return site.post("rerank", query="the?", **asked).json()["results"]


def vectors(site, **asked):
    return np.array([item["embedding"] for item in site.post("embeddings", **asked).json()["data"]], np.float32)


def test_scores_have_the_bits_of_rerank_and_come_best_first(site, models):
    scores = models["ranker"].rerank("the?", DOCUMENTS)
    wanted = [{"index": n, "relevance_score": float(scores[n])} for n in np.argsort(-scores, kind="stable")]
    assert results(site, model="ranker", documents=DOCUMENTS, top_n=999) == wanted
    (best,) = results(site, documents=[{"text": text} for text in DOCUMENTS], top_n=1, return_documents=True)
    assert best == wanted[0] | {"document": {"text": DOCUMENTS[best["index"]]}}


@pytest.mark.parametrize(
    ("asked", "param", "cause"),
    [
        ({"documents": []}, "documents", "not empty"),
        ({"documents": "a"}, "documents", "valid list"),
        ({"documents": ["a", 5]}, "documents[1]", "must be a string"),
        ({"documents": ["a"] * 2049}, "documents", "limit of 2,048"),
        ({"query": None}, "query", "required"),
        ({"query": "a" * 9000, "documents": ["a"] * 2000}, "query", "once for each document"),
        ({"top_n": 0}, "top_n", "greater than"),
        ({"max_tokens_per_doc": 9}, "max_tokens_per_doc", "does not implement"),
        ({"model": "embedder"}, "model", "needs a reranker"),
    ],
)
def test_what_cannot_be_reranked_is_refused(site, asked, param, cause):
    error = site.refusal("rerank", **{"query": "a", "documents": ["b"], **asked})
    assert error["param"] == param and cause in error["message"]


def test_a_language_model_embeds_with_prompts_and_still_generates(site, models):
    embedder, texts = models["embedder"], TEXTS[:4]
    assert_array_equal(vectors(site, input=texts), embedder.embed(texts))
    options = {"prompt_name": "query", "normalize": False}
    assert_array_equal(vectors(site, input=texts, dimensions=9, **options), embedder.embed(texts, **options)[:, :9])
    assert site.refusal("embeddings", input="a", prompt_name="b")["param"] == "prompt_name"
    assert "cannot take a prompt" in site.refusal("embeddings", input=[5], prompt_name="query")["message"]
    answer = site.post("completions", model="embedder", prompt="the", max_tokens=5, temperature=0).json()
    assert answer["choices"][0]["text"] == embedder.generate("the", 5).text
    assert {model.id: model.task for model in site.openai.models.list()} == {"ranker": "rerank", "embedder": "embed"}
    assert_array_equal(vectors(site, model="ranker", input=texts), models["ranker"].embed(texts))


def test_a_language_model_whose_modules_are_refused_is_still_served(tmp_path):
    model = el.models.load(write_modules(write_decoder_embedder(tmp_path), ("Router", {})))
    with pytest.warns(UserWarning, match="served only as a language model"), serving({"a": model}) as site:
        assert site.openai.models.retrieve("a").task == "generate"


def test_a_long_list_does_not_hold_up_a_short_one(site, monkeypatch):
    jobs, next_results = [], ReadingJob.next_results
    monkeypatch.setattr(ReadingJob, "next_results", lambda job: jobs.append(job) or next_results(job))
    with site.send_raw("rerank", query="a", documents=["weft " * 20] * 2048):
        eventually(lambda: jobs)
        assert len(results(site, documents=["a"])) == 1 and not jobs[0].has_ended


@pytest.mark.slow
def test_two_ranks_rerank(models):
    ranker = models["ranker"]
    with serve_command(ranker._checkpoint.folder, "--shards", 2, launcher=[MPIEXEC, "-n", "2"]) as (site, *_):
        got = {result["index"]: result["relevance_score"] for result in results(site, documents=DOCUMENTS)}
    assert_allclose([got[n] for n in sorted(got)], ranker.rerank("the?", DOCUMENTS), atol=1e-5)
