"""Dense modules, prompts and decoders that embed, against sentence-transformers."""

import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer

import einloom as el
from tests.formats.test_hub import hub  # noqa: F401
from tests.support.encoders import (
    NORMALIZE,
    PROMPTS,
    TEXTS,
    change_json,
    dense,
    pooling,
    write_decoder_embedder,
    write_model,
    write_modules,
)

pytestmark = pytest.mark.filterwarnings("error:.*no use for")
IDENTITY = "torch.nn.modules.linear.Identity"


def check_vectors(folder, prompt_names=(None, "query"), **options):
    model, peer = el.models.load(folder, **options), SentenceTransformer(str(folder), device="cpu")
    for name in prompt_names:
        wanted = peer.encode(TEXTS, prompt_name=name, batch_size=1)
        assert_allclose(model.embed(TEXTS, prompt_name=name), wanted, atol=5e-5)
    return model


@pytest.mark.parametrize(
    "modules",
    [
        [pooling("cls"), dense(128, 40), NORMALIZE],
        [
            pooling(["mean", "max"]),
            dense(256, 40, "torch.nn.GELU", use_residual=True),
            dense(40, 40, use_residual=True),
        ],
        [pooling(["cls", "max", "mean", "weightedmean", "lasttoken"], include_prompt=False)],
        [pooling("cls", include_prompt=False)],
    ],
    ids=str,
)
def test_modules_and_prompts(tmp_path, modules):
    folder = write_modules(write_model(tmp_path, "bert"), *modules, prompts=PROMPTS, default_prompt_name="title")
    check_vectors(folder, [None, "query", "document"])


def test_a_prompt_is_counted_without_the_special_token_that_would_end_it(tmp_path):
    folder = write_modules(write_model(tmp_path, "bert"), pooling("mean", include_prompt=False), prompts=PROMPTS)
    with pytest.raises(el.DataError, match=r"texts\[1\]: the text has no token after its prompt"):
        el.models.load(folder).embed(["a", ""], prompt_name="query")
    check_vectors(change_json(folder / "tokenizer_config.json", sep_token="</s>"))


def test_normalize_overrules_the_checkpoint_and_comes_after_its_cut(tmp_path):
    folder = write_modules(write_model(tmp_path, "bert"), pooling("mean"), NORMALIZE, truncate_dim=40)
    model, peer = check_vectors(folder), SentenceTransformer(str(folder), device="cpu")
    assert_allclose(model.embed(TEXTS, normalize=True), peer.encode(TEXTS, normalize_embeddings=True), atol=1e-5)
    del peer[2]
    assert_allclose(model.embed(TEXTS, normalize=False), peer.encode(TEXTS), atol=1e-5)


def strip_root(folder):
    weights = load_file(folder / "model.safetensors")
    kept = {name.removeprefix("model."): weight for name, weight in weights.items() if name != "lm_head.weight"}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_forms_of_qwen3_embedding(tmp_path, is_tied):
    folder = strip_root(write_decoder_embedder(tmp_path / "model", tie_word_embeddings=is_tied))
    model = check_vectors(folder)
    assert hasattr(model, "generate") == is_tied
    if is_tied:
        assert len(model.generate("the", 3, ignore_eos=True).tokens) == 3
    with pytest.raises(el.CheckpointError, match="has no head to rerank with"):
        model.rerank("a", ["b"])
    model.save(tmp_path / "saved")
    check_vectors(tmp_path / "saved", shards=2)


def test_the_form_of_embedding_gemma(tmp_path):
    folder = write_model(tmp_path / "model", "gemma3", "TextModel", use_bidirectional_attention=True)
    layers = dense(128, 200, IDENTITY, bias=False), dense(200, 128, IDENTITY, bias=False)
    model = check_vectors(write_modules(folder, pooling("mean"), *layers, NORMALIZE, prompts=PROMPTS))
    shutil.rmtree(folder)
    model.save(tmp_path / "saved")
    assert_array_equal(check_vectors(tmp_path / "saved").embed(TEXTS), model.embed(TEXTS))
    el.models.load(write_model(tmp_path / "other", "bert")).save(tmp_path / "saved")
    assert not list((tmp_path / "saved").glob("*_Dense"))


@pytest.mark.parametrize("family", ["mistral", "gpt2", "lfm2"])
def test_a_bare_decoder(tmp_path, family):
    check_vectors(write_model(tmp_path, family))


def test_a_pipeline_that_puts_texts_in_the_chat_template(tmp_path):
    folder = write_model(tmp_path / "base", "qwen3")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}")
    SentenceTransformer(str(folder), device="cpu", prompts=PROMPTS).save(str(tmp_path / "saved"))
    check_vectors(tmp_path / "saved")


def test_a_real_mpnet():
    check_vectors(el.models.load("sentence-transformers/all-mpnet-base-v2")._checkpoint.folder, [None])


def test_dense_modules_come_from_the_hub_even_if_the_rest_is_cached(hub):  # noqa: F811
    write_modules(write_model(hub.folder, "bert"), pooling("mean"), dense(128, 40))
    shutil.copytree(hub.folder / "2_Dense", hub.folder / "2_Dense_unlisted")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("acme/tiny", name)
    assert_array_equal(el.models.load("acme/tiny").embed(TEXTS), el.models.load(hub.folder).embed(TEXTS))
    assert not any("unlisted" in str(request) for request in hub.requests)
    hub.requests.clear()
    assert el.models.load("acme/tiny").embed("a").shape == (40,) and hub.requests == []


@pytest.mark.parametrize(
    ("module", "damage", "message"),
    [
        (dense(64, 40), None, "in_features must be the 128"),
        (dense(128, 40, "own.Tanh"), None, "activation_function"),
        (dense(128, 40, module_input_name="token_embeddings"), None, "module_input_name"),
        (dense(128, 40), lambda path: path.rename(path.with_name("pytorch_model.bin")), "pickle"),
        (dense(128, 40), lambda path: path.write_bytes(path.read_bytes()[:-9]), "2_Dense.model.safetensors"),
        (dense(128, 40), lambda path: path.write_bytes(b""), "2_Dense.model.safetensors"),
        (dense(128, 40), lambda path: save_file({"linear.weight": np.ones((40, 128))}, path), "linear.bias"),
    ],
)
def test_a_bad_dense_module_is_named_and_leaves_the_hidden_states(tmp_path, module, damage, message):
    folder = write_modules(write_model(tmp_path, "bert"), pooling("mean"), module)
    if damage:
        damage(folder / "2_Dense" / "model.safetensors")
    model = el.models.load(folder)
    with pytest.raises(el.CheckpointError, match=message):
        model.embed("a")
    assert model.hidden_states([[5]]).shape == (1, 1, 128)
