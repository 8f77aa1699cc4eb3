from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._server.jobs import ReadingJob
from tests.support.adapters import write_lora
from tests.support.checkpoints import MINILM, write_checkpoint, write_json
from tests.support.served import ASK
from tests.support.serving import Gate, eventually, serving

TEXTS = [f"The tide {number} is high. " * (1 + number * 7 % 30) for number in range(40)]


@pytest.fixture(scope="module")
def encoder():
    return el.models.load(MINILM)


@pytest.fixture(scope="module")
def adapted(model, tmp_path_factory):
    return model.with_adapter(write_lora(tmp_path_factory.mktemp("adapter")))


@pytest.fixture(scope="module")
def site(model, adapted, encoder):
    with serving({"tiny": model, "tuned": adapted, MINILM: encoder}, {"temperature": 0.0}) as site:
        yield site


def vectors(site, **asked):
    got = site.lenient_openai.embeddings.create(model=MINILM, **asked)
    assert [item.index for item in got.data] == list(range(len(got.data)))
    return np.array([item.embedding for item in got.data], np.float32)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_embeddings_have_the_bits_of_embed(site, encoder, encoding):
    assert_array_equal(vectors(site, input=TEXTS, **encoding), encoder.embed(TEXTS))
    assert_array_equal(vectors(site, input="", **encoding), encoder.embed([""]))


def test_more_texts_than_embed_tokenises_at_once_have_its_bits_too(site, encoder, monkeypatch):
    monkeypatch.setattr("einloom.models._packs._TOKENIZED_AT_ONCE", 7)
    assert_array_equal(vectors(site, input=TEXTS[:20]), encoder.embed(TEXTS[:20]))


def test_token_ids_are_the_models_own(site, encoder):
    ids = encoder.tokenizer.encode("A loom.")
    assert_array_equal(vectors(site, input=ids), encoder.embed(["A loom."]))
    assert (
        site.openai.embeddings.create(model=MINILM, input=[ids, ids], encoding_format="float").usage.total_tokens == 12
    )


def test_fewer_dimensions_are_normalised_again(site, encoder):
    first = encoder.embed(TEXTS[:2])[:, :64]
    assert_allclose(vectors(site, input=TEXTS[:2], dimensions=64), first / np.linalg.norm(first, axis=1)[:, None], 1e-6)
    assert_array_equal(vectors(site, input=TEXTS[:2], dimensions=384), encoder.embed(TEXTS[:2]))


@pytest.mark.parametrize(
    ("asked", "param", "cause"),
    [
        ({"input": ["A loom.", "tide " * 255]}, "input[1]", "more than the model's 256 tokens"),
        ({"input": [5] * 257}, "input", "257 tokens"),
        ({"input": [[10**6]]}, "input[0]", "out of range"),
        ({"input": []}, "input", "no list may be empty"),
        ({"input": ["a"] * 2049}, "input", "limit of 2,048"),
        ({"input": "a", "dimensions": 385}, "dimensions", "384"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ({"input": "a", "model": "tiny"}, "model", "tiny is a language model"),
    ],
)
def test_what_cannot_be_embedded_is_refused(site, asked, param, cause):
    error = site.refusal("embeddings", **asked)
    assert error["param"] == param and cause in error["message"]


def test_a_route_needs_its_kind_of_model(site):
    assert "is a text encoder" in site.refusal("chat/completions", model=MINILM, messages=ASK)["message"]
    assert "needs a reranker" in site.refusal("rerank", model=MINILM, query="a", documents=["b"])["message"]
    assert site.refusal("rerank", 404, model="another")["code"] == "model_not_found"


def test_the_list_has_each_model_and_adapter(site):
    listed = [(model.id, model.task, model.has_chat_template) for model in site.openai.models.list()]
    assert listed == [("tiny", "generate", True), ("tuned", "generate", True), (MINILM, "embed", False)]
    assert site.openai.models.retrieve(MINILM).context_length == 256


def test_adapters_share_steps_and_keep_their_own_bits(site, model, adapted, monkeypatch):
    wanted = [each.generate("The tide", 20, logprobs=0, ignore_eos=True).logprobs.tolist() for each in (model, adapted)]
    gate = Gate(monkeypatch)
    with ThreadPoolExecutor() as pool:
        asked = {"prompt": "The tide", "max_tokens": 20, "logprobs": 0, "ignore_eos": True}
        answers = [pool.submit(site.post, "completions", model=name, **asked) for name in ("tiny", "tuned")]
        eventually(lambda: site.submitted() == 2)
        gate.open()
    assert [answer.result().json()["choices"][0]["logprobs"]["token_logprobs"] for answer in answers] == wanted
    assert wanted[0] != wanted[1] and max(map(len, gate.steps)) == 2


def test_a_corpus_holds_up_neither_a_chat_nor_a_query(site, monkeypatch):
    packs, next_results = [], ReadingJob.next_results
    monkeypatch.setattr(ReadingJob, "next_results", lambda job: packs.append(job) or next_results(job))
    with site.send_raw("embeddings", input=["tide " * 250] * 2048):
        eventually(lambda: packs)
        assert site.post("chat/completions", messages=ASK, max_tokens=50, ignore_eos=True).status_code == 200
        assert len(vectors(site, input="A query.")) == 1
        assert not packs[0].has_ended
    eventually(lambda: not site.server.dispatcher._worker.lanes[MINILM, True].jobs)
    assert not packs[0].has_ended  # since its client left


def sampled(site, **asked):
    response = site.post("completions", prompt="The", max_tokens=30, seed=1, ignore_eos=True, **asked)
    return response.json()["choices"][0]["text"]


def test_defaults_come_from_the_flags_then_the_checkpoint_then_openai(tmp_path):
    plain = el.models.load(write_checkpoint(tmp_path / "plain"))
    models = {"plain": plain}
    configs = {"own": {"temperature": 0.5, "top_k": 4, "top_p": 7}, "greedy": {"do_sample": False, "temperature": 2}}
    for name, config in configs.items():
        write_json(write_checkpoint(tmp_path / name) / "generation_config.json", config)
        models[name] = el.models.load(tmp_path / name)

    def wanted(temperature, top_k=None):
        return plain.generate("The", 30, temperature, top_k, seed=1, ignore_eos=True).text

    with pytest.warns(UserWarning, match="a default of own .* top_p must be"), serving(models) as site:
        assert sampled(site) == wanted(1.0)
        assert sampled(site, model="own") == sampled(site, model="own", temperature=None) == wanted(0.5, 4)
        assert sampled(site, model="own", top_k=0) == wanted(0.5)
        assert sampled(site, model="greedy") == wanted(0.0)
    with pytest.warns(UserWarning, match="top_p"), serving(models, {"temperature": 3.0}) as site:
        assert sampled(site, model="own") == wanted(3.0, 4)
        assert sampled(site, model="own", temperature=0.25) == wanted(0.25, 4)
