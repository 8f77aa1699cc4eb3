"""Fine-tuned encoders against Transformers, PEFT and sentence-transformers: their files, losses and gradients."""

import json
import string

import numpy as np
import peft
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import einloom as el
from einloom._training.encoders import embeddings
from tests.support.checkpoints import write_json
from tests.support.encoder_training import LABELLED, PAIRS, loss_and_gradients
from tests.support.encoders import (
    ENCODERS,
    NORMALIZE,
    PAD,
    PROMPTS,
    TEXTS,
    dense,
    pooling,
    write_classifier,
    write_decoder_embedder,
    write_model,
    write_modules,
)
from tests.support.families import torch, transformers

pytestmark = pytest.mark.filterwarnings("error:.*no use for", "error:.*missing adapter keys", "error:.*Unexpected key")
BRIEFLY = {"steps": 2, "lr": 3e-3, "batch_size": 8}
MEAN = pooling("mean")
Classifier = transformers.AutoModelForSequenceClassification


def opened(base, out, full):
    return el.models.load(out) if full else el.models.load(base, adapter=out)


def assert_same_gradients(ours, peer, root):
    """`ours` has the names of a model's params, and the peer has been through `backward`."""

    def bare(name):
        for part in ("base_model.model.", ".default", ".modules_to_save", "0.model."):
            name = name.replace(part, "")
        return name.removeprefix(root).replace("_Dense", "")

    theirs = {bare(name): x.grad.numpy() for name, x in peer.named_parameters() if x.grad is not None}
    ours = {bare(name): x for name, x in ours.items()}
    assert ours.keys() == theirs.keys()
    largest = max(np.abs(x).max() for x in theirs.values())
    assert largest > 1e-3
    for name, gradient in ours.items():
        assert_allclose(gradient, theirs[name], rtol=1e-3, atol=2e-5 * largest, err_msg=name)


def peer_logits(peer, base, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    inputs = (tokenizer(row["text"], row.get("text_pair"), truncation=True, return_tensors="pt") for row in rows)
    return torch.cat([peer(**each).logits for each in inputs])


def assert_classifies_like(model, peer, base):
    texts = [(row["text"], row["text_pair"]) if "text_pair" in row else row["text"] for row in LABELLED]
    wanted = peer_logits(peer, base, LABELLED).softmax(-1).detach().numpy()
    got = [[dict(labels)[peer.config.id2label[number]] for number in range(3)] for labels in model.classify(texts)]
    assert_allclose(got, wanted, atol=3e-5)


def check_classifier(base, tmp_path, full, **options):
    out, merged = tmp_path / "out", tmp_path / "merged"
    tuned = el.finetune(base, LABELLED, out, full=full, columns={"label": "label"}, **BRIEFLY, **options)
    model = opened(base, out, full)
    model.save(merged)
    tuned.save(tmp_path / "saved")
    for name in ("config.json", "model.safetensors"):
        assert (merged / name).read_bytes() == (tmp_path / "saved" / name).read_bytes()
    assert not [*merged.glob("*sentence*"), *merged.glob("modules.json"), *merged.glob("*_Pooling")]
    whole, problems = Classifier.from_pretrained(merged, output_loading_info=True)
    assert whole.config.architectures == [type(whole).__name__]
    assert not any(problems.values()) and load_file(merged / "model.safetensors").keys() == whole.state_dict().keys()
    assert_classifies_like(tuned, whole, base)
    if full:
        peer = Classifier.from_pretrained(out)
    else:
        names = json.loads((out / "adapter_labels.json").read_text())["labels"]
        labels = {"id2label": dict(enumerate(names)), "ignore_mismatched_sizes": True}
        assert_classifies_like(model, Classifier.from_pretrained(out, **labels), base)
        peer = peft.AutoPeftModelForSequenceClassification.from_pretrained(out, is_trainable=True, **labels).eval()
    assert_classifies_like(model, peer, base)

    targets = torch.tensor([model.config["label2id"][row["label"]] for row in LABELLED])
    wanted = torch.nn.functional.cross_entropy(peer_logits(peer, base, LABELLED), targets)
    wanted.backward()
    loss, gradients = loss_and_gradients(model, LABELLED, full=full)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert_same_gradients(gradients, peer, model._architecture.family.root)


@pytest.mark.parametrize("family", ENCODERS)
def test_a_classifier_of_each_family(tmp_path, family):
    full = family in ("bert", "xlm-roberta")
    check_classifier(write_model(tmp_path / "base", family, "Model" if full else "ForMaskedLM"), tmp_path, full)


@pytest.mark.parametrize(
    ("write", "full"),
    [
        (lambda folder: write_model(folder, "bert", "ForMaskedLM"), False),
        (lambda folder: write_model(folder, "modernbert", "ForMaskedLM", classifier_pooling="mean"), True),
        (lambda folder: write_model(folder, "bert", "ForTokenClassification", num_labels=3), False),
        (lambda folder: write_modules(write_model(folder, "bert"), MEAN, dense(128, 16)), False),
        (lambda folder: write_classifier(folder, "roberta", labels=5), False),
        (lambda folder: write_classifier(folder, "bert", labels=1), True),
        (lambda folder: write_classifier(folder, "gpt2", labels=2), False),
        (lambda folder: write_model(folder, "llama", pad_token_id=PAD), True),
        (lambda folder: write_modules(write_model(folder, "gemma3", "ForCausalLM", pad_token_id=PAD), MEAN), False),
    ],
    ids=["no pooler", "mean", "tagger", "embedder", "other labels", "reranker", "gpt2", "bare llama", "language model"],
)
def test_a_classifier_from_each_kind_of_base(tmp_path, write, full):
    check_classifier(write(tmp_path / "base"), tmp_path, full)


def test_a_pipeline_names_the_labels(tmp_path):
    tuned = el.finetune(write_model(tmp_path / "base", "bert"), LABELLED, tmp_path / "out", full=True, **BRIEFLY)
    (wanted,) = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")("the loom")
    assert tuned.classify("the loom")[0] == (wanted["label"], pytest.approx(wanted["score"], abs=1e-5))


def check_embedder(base, tmp_path, full, monkeypatch, prompts=("", ""), **options):
    out, merged = tmp_path / "out", tmp_path / "merged"
    tuned = el.finetune(base, PAIRS, out, full=full, **BRIEFLY, **options)
    model, peer = opened(base, out, full), SentenceTransformer(str(out), device="cpu").eval()
    model.save(merged)
    tuned.save(tmp_path / "saved")
    wanted = peer.encode(TEXTS, batch_size=1)
    for each in (tuned, model, el.models.load(merged), el.models.load(tmp_path / "saved")):
        assert_allclose(each.embed(TEXTS), wanted, atol=3e-5)
    assert_allclose(SentenceTransformer(str(merged), device="cpu").encode(TEXTS, batch_size=1), wanted, atol=3e-5)

    for name, weight in peer.named_parameters():
        weight.requires_grad_(full or ".default" in name or not name.startswith("0."))
    columns = zip(("anchor", "positive", "negative"), (*prompts, prompts[1]))
    features = [peer.preprocess([pair[column] for pair in PAIRS], prompt=prompt) for column, prompt in columns]
    wanted = MultipleNegativesRankingLoss(peer)(features, None)
    wanted.backward()
    for is_one_pack in (True, False):
        if not is_one_pack:
            monkeypatch.setattr(embeddings, "fits_one_pack", lambda *_: False)
        loss, gradients = loss_and_gradients(model, PAIRS, full=full)
        assert loss == pytest.approx(wanted.item(), rel=2e-5)
        assert_same_gradients(gradients, peer, model._architecture.family.root)


@pytest.mark.parametrize(("family", "full"), [("mpnet", True), ("modernbert", False)])
def test_an_embedder_from_a_masked_language_model(tmp_path, monkeypatch, family, full):
    check_embedder(write_model(tmp_path / "base", family, "ForMaskedLM"), tmp_path, full, monkeypatch)


EVERY_MODE = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.mark.parametrize(
    ("modules", "full"),
    [
        ([pooling("cls"), dense(128, 32), NORMALIZE], False),
        ([pooling(EVERY_MODE, include_prompt=False)], False),
        ([pooling("mean"), dense(128, 32, use_residual=True), dense(32, 16, bias=False), NORMALIZE], True),
    ],
)
def test_the_modules_of_a_pipeline(tmp_path, monkeypatch, modules, full):
    base = write_modules(write_model(tmp_path / "base", "bert"), *modules, prompts={"query": "Ask: ", "document": "a "})
    check_embedder(base, tmp_path, full, monkeypatch, prompts=("Ask: ", "a "))
    for path in base.glob("*_Dense/model.safetensors"):
        before, after = load_file(path), load_file(tmp_path / "out" / path.relative_to(base))
        assert all(not np.array_equal(before[name], after[name]) for name in before)


def test_a_language_model_that_embeds(tmp_path, monkeypatch):
    check_embedder(write_decoder_embedder(tmp_path / "base"), tmp_path, False, monkeypatch, (PROMPTS["query"], ""))


def test_an_adapter_names_the_tokenizer_that_the_config_implied(tmp_path, monkeypatch):
    base = write_model(tmp_path / "base", "bert")
    (base / "tokenizer.json").unlink()
    pieces = [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
    (base / "vocab.txt").write_text("\n".join(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *pieces]))
    write_json(base / "tokenizer_config.json", {"model_max_length": 64})
    check_embedder(base, tmp_path, False, monkeypatch)


def test_a_recurrent_embedder_runs_each_text_by_itself(tmp_path, monkeypatch):
    base = write_modules(write_model(tmp_path / "base", "lfm2"), pooling("lasttoken"))
    check_embedder(base, tmp_path, False, monkeypatch)


def test_an_embedder_from_a_reranker(tmp_path, monkeypatch):
    base = write_modules(write_classifier(tmp_path / "base"), model_type="CrossEncoder")
    check_embedder(base, tmp_path, True, monkeypatch)


def peft_adapter(peer, folder, **options):
    config = peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **options)
    peft.get_peft_model(peer, config).save_pretrained(folder)
    return folder


ADAPTERS = {
    "of a classifier": (Classifier, {"task_type": "SEQ_CLS", "target_modules": "all-linear"}),
    "of the body": (
        transformers.AutoModel,
        {"target_modules": r"encoder\.layer\.1\..*(query|dense)", "modules_to_save": ["LayerNorm"]},
    ),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_of_pefts_goes_on_to_either_task(tmp_path, monkeypatch, kind):
    base, (auto_class, options) = write_model(tmp_path / "base", "bert"), ADAPTERS[kind]
    adapter = peft_adapter(auto_class.from_pretrained(base), tmp_path / "adapter", **options)
    start = el.models.load(base, adapter=adapter)
    for rows in (LABELLED, PAIRS):
        assert_allclose(el.finetune(start, rows, steps=1, lr=1e-9).embed(TEXTS), start.embed(TEXTS), atol=1e-5)
    check_classifier(base, tmp_path / "classifier", False, adapter=adapter)
    check_embedder(base, tmp_path / "embedder", False, monkeypatch, adapter=adapter)


def test_an_adapted_pooler_goes_on_as_a_whole_layer(tmp_path):
    base, (_, options) = write_model(tmp_path / "base", "bert"), ADAPTERS["of a classifier"]
    adapter = peft_adapter(Classifier.from_pretrained(base), tmp_path / "adapter", **options)
    assert any("pooler.dense.lora_A" in name for name in load_file(adapter / "adapter_model.safetensors"))
    start = el.models.load(base, adapter=adapter)
    tuned = el.finetune(start, [{"text": "a", "label": 0}, {"text": "b", "label": 1}], steps=1, lr=1e-9)
    assert dict(tuned.classify("the loom"))["1"] == pytest.approx(dict(start.classify("the loom"))["LABEL_1"], abs=1e-6)
