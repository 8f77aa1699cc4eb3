"""`classify` against Transformers' pipeline, and `rerank` against sentence-transformers' CrossEncoder."""

import numpy as np
import peft
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder

import einloom as el
from einloom._text.truncation import Truncator
from tests.support.encoders import (
    ENCODERS,
    PAD,
    TEXTS,
    change_json,
    write_classifier,
    write_decoder_reranker,
    write_model,
)
from tests.support.families import peer_of, torch, transformers

pytestmark = pytest.mark.filterwarnings("error:.*no use for")
QUERY = "the loom?"
PAIRS = [(QUERY, text) for text in TEXTS] + [("a " * 90, "b " * 80), ("a " * 80, "b " * 80), ("a " * 90, "b")]
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"


def assert_labels_like(model, peer, tokenizer, texts):
    pipeline = transformers.pipeline("text-classification", model=peer, tokenizer=tokenizer, device="cpu")
    for text, got in zip(texts, model.classify(texts), strict=True):
        given = text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}
        wanted = pipeline(given, top_k=5, truncation=True)
        assert [label for label, _ in got] == [each["label"] for each in wanted]
        assert_allclose([score for _, score in got], [each["score"] for each in wanted], atol=3e-5)


def check_labels(folder, texts=TEXTS + PAIRS, **options):
    assert_labels_like(el.models.load(folder, **options), peer_of(folder), str(folder), texts)


def check_scores(folder, query=QUERY, **options):
    got = el.models.load(folder, **options).rerank(query, TEXTS)
    assert type(got) is np.ndarray and got.dtype == np.float32
    peer = CrossEncoder(str(folder), device="cpu")
    assert_allclose(got, peer.predict([(query, text) for text in TEXTS], batch_size=1), atol=5e-5)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in [*ENCODERS, "qwen3", "gpt2", "gpt_neox"]),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "relu"}),
        ("llama", {"pad_token_id": 2}),  # which ends every text
        ("llama", {"pad_token_id": None}),
        ("bert", {"problem_type": "multi_label_classification"}),
        ("bert", {"problem_type": "regression"}),
        ("bert", {"labels": 1}),
    ],
    ids=str,
)
def test_labels(tmp_path, family, changes):
    check_labels(write_classifier(tmp_path, family, **{"labels": 7, **changes}))


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_a_head_with_shards_and_quantised_weights(tmp_path, family):
    folder = write_classifier(tmp_path, family)
    check_scores(folder, shards=3)
    exact, rounded = (el.models.load(folder, quantize).rerank(QUERY, TEXTS) for quantize in (None, "q8_0"))
    assert 0 < np.abs(rounded - exact).max() < 0.05


@pytest.mark.parametrize(
    ("config", "tokenizer"),
    [
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, {"model_max_length": 21}),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, {"truncation_side": "left"}),
        ({"problem_type": "regression"}, {"model_input_names": ["input_ids", "attention_mask"]}),
    ],
    ids=str,
)
def test_scores_follow_the_configs(tmp_path, config, tokenizer):
    change_json(write_classifier(tmp_path) / "config.json", **config)
    check_scores(change_json(tmp_path / "tokenizer_config.json", **tokenizer), query="the query is long " * 3)


def test_a_reranker_that_sentence_transformers_saved(tmp_path):
    options = {"prompts": {"ask": "Ask: "}, "default_prompt_name": "ask", "max_length": 30}
    peer = CrossEncoder(
        str(write_classifier(tmp_path / "base")), activation_fn=torch.nn.GELU(), device="cpu", **options
    )
    peer.save(str(tmp_path / "saved"))
    check_scores(tmp_path / "saved")
    check_labels(tmp_path / "saved")  # which has no prompt


@pytest.mark.parametrize("false_token", [11, None])
def test_a_language_model_that_reranks(tmp_path, false_token):
    folder = write_decoder_reranker(tmp_path / "model", false_token)
    check_scores(folder)
    model = el.models.load(folder)
    assert len(model.generate([5, 6], 3, ignore_eos=True).tokens) == 3
    model.save(tmp_path / "saved")
    assert_array_equal(el.models.load(tmp_path / "saved").rerank(QUERY, TEXTS), model.rerank(QUERY, TEXTS))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}."
    )
    with pytest.raises(el.CheckpointError, match='drops the roles "query" and "document"'):
        el.models.load(folder).rerank(QUERY, TEXTS)


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("bert", "ForSequenceClassification"),
        ("bert", "Model"),
        ("roberta", "ForMaskedLM"),
        ("modernbert", "ForMaskedLM"),
        ("qwen3", "ForCausalLM"),
    ],
)
def test_an_adapter_brings_a_head(tmp_path, family, ending):
    base = write_model(tmp_path / "base", family, ending, pad_token_id=PAD)
    kind = transformers.AutoModelForSequenceClassification
    peer = kind.from_pretrained(base, num_labels=3, ignore_mismatched_sizes=True)
    config = peft.LoraConfig(
        task_type="SEQ_CLS", r=2, lora_alpha=0.2, target_modules="all-linear", init_lora_weights=False
    )
    adapted = peft.get_peft_model(peer, config).eval()
    for weight in adapted.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(tmp_path / "adapter")
    model = el.models.load(base, adapter=tmp_path / "adapter")
    assert_labels_like(model, adapted.merge_and_unload(), str(base), TEXTS)
    model.save(tmp_path / "merged")
    assert_labels_like(model, peer_of(tmp_path / "merged"), str(base), TEXTS)


def test_an_adapter_for_the_body_reaches_the_pooler(tmp_path):
    peer = peer_of(write_classifier(tmp_path / "base", labels=3))
    config = peft.LoraConfig(r=2, lora_alpha=0.2, target_modules=["dense"], init_lora_weights=False)
    peft.get_peft_model(peer.bert, config).save_pretrained(tmp_path / "adapter")
    assert_labels_like(
        el.models.load(tmp_path / "base", adapter=tmp_path / "adapter"), peer, str(tmp_path / "base"), TEXTS
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weights: None, None),
        (lambda weights: weights.pop("bert.pooler.dense.bias"), "lack 'bert.pooler.dense.bias'"),
        (lambda weights: weights.update({"classifier.weight": np.ones((2, 5), np.float32)}), r"has shape \[2, 5\]"),
    ],
)
def test_the_body_is_the_same_with_a_head_or_a_broken_one(tmp_path, damage, cause):
    folder = write_classifier(tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    damage(weights)
    save_file(weights, folder / "model.safetensors")
    model = el.models.load(folder)
    plain = el.models.load(change_json(folder / "config.json", architectures=["BertModel"]))
    assert list(model.params) == list(plain.params)
    assert_array_equal(model.embed(TEXTS), plain.embed(TEXTS))
    changed = model.with_params({name: weight * 1.1 for name, weight in plain.params.items()})
    changed.save(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert saved.keys() == weights.keys() and np.array_equal(saved["classifier.weight"], weights["classifier.weight"])
    if cause is None:
        assert_labels_like(changed, peer_of(tmp_path / "saved"), str(folder), TEXTS)
    else:
        with pytest.raises(el.CheckpointError, match=f"has no head to rerank with: .*{cause}"):
            model.rerank(QUERY, TEXTS)


@pytest.mark.parametrize(
    "source",
    ["distilbert/distilbert-base-uncased-finetuned-sst-2-english", MS_MARCO],
)
def test_real_classifiers(source):
    model = el.models.load(source)
    folder = model._checkpoint.folder
    texts = ["A lovely trip.", "Naïve café, 你好 [MASK]!", ("Where?", "It was dreadful. " * 200), ""]
    assert_labels_like(model, peer_of(folder), str(folder), texts)


def test_a_real_reranker():
    check_scores(el.models.load(MS_MARCO)._checkpoint.folder)


@pytest.mark.parametrize(
    "source",
    [MS_MARCO, "FacebookAI/roberta-base", "sentence-transformers/all-mpnet-base-v2", "FacebookAI/xlm-roberta-base"],
)
@pytest.mark.parametrize("limit", [23, 24])
def test_pairs_are_framed_and_cut_as_in_transformers(source, limit):
    model = el.models.load(source)
    truncator = Truncator(model.tokenizer, limit, "start", lowers_case=False)
    peer = transformers.AutoTokenizer.from_pretrained(model._checkpoint.folder)
    counts = [1, 9, 10, 11, 30, 3000, 4000]
    for first, second in ((" the" * m, " a" * n) for m in counts for n in counts):
        got, wanted = truncator.pair(first, second), peer(first, second, truncation=True, max_length=limit)
        assert got.ids == wanted["input_ids"] and got.types == wanted.get("token_type_ids", got.types)
