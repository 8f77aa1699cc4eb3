"""Fine-tuning an encoder. Its losses, gradients and files are compared with other libraries' in tests/parity."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import einloom as el
from einloom._distributed.replicas import Replicas
from einloom._training.encoders import embeddings, pooled, ranking
from einloom._training.run import Run
from tests.support.checkpoints import write_checkpoint, write_json
from tests.support.encoder_training import LABELLED, PAIRS, loss_and_gradients, write_bert
from tests.support.ranks import command, succeed
from tests.support.training import log

EITHER_TASK = pytest.mark.parametrize("rows", [LABELLED, PAIRS], ids=["classifier", "embeddings"])
TEXTS = ["the loom", "a low tide", "rye"]
UNCHANGED = {"steps": 1, "lr": 1e-9}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def bert(base):
    return el.models.load(base)


@pytest.fixture(scope="module")
def trained(bert, tmp_path_factory):
    """A classifier, and the folder of its adapter."""
    out = tmp_path_factory.mktemp("adapter")
    return el.finetune(bert, LABELLED, out, steps=40, lr=1e-2, batch_size=6, eval_data=LABELLED), out


def with_labels(*labels):
    return [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)]


def labels_of(model):
    return list(model.config["id2label"].values())


def probabilities(model):
    return [[dict(ranked)[label] for label in labels_of(model)] for ranked in model.classify(TEXTS)]


def write_pipeline(folder, include_prompt=True, **whole):
    """With a Dense module."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    for path in kinds:
        (write_bert(folder) / path).mkdir(exist_ok=True)
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "config_sentence_transformers.json", whole)
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": ["max", "mean"], "include_prompt": include_prompt})
    write_json(folder / "2_Dense/config.json", {"in_features": 128, "out_features": 16, "bias": False})
    weight = np.random.default_rng(0).standard_normal((16, 128), np.float32) / 10
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    return folder


def assert_same_step(got, wanted):
    assert got[0] == pytest.approx(wanted[0], rel=1e-5)
    largest = max(np.abs(gradient).max() for gradient in wanted[1].values())
    for name, gradient in wanted[1].items():
        assert_allclose(got[1][name], gradient, atol=2e-5 * largest, err_msg=name)


def test_a_classifier_learns_and_keeps_its_labels_in_every_form(base, bert, trained, tmp_path):
    tuned, adapter = trained
    assert [ranked[0][0] for ranked in tuned.classify(TEXTS)] == ["cloth", "sea", "bread"]
    first, *_, last = log(adapter)
    assert (
        first["loss"] == pytest.approx(np.log(3), abs=0.05) and last["eval_loss"] < 0.1 and last["eval_accuracy"] == 1
    )
    loaded = el.models.load(base, adapter=adapter)
    loaded.save(tmp_path)
    for model in (loaded, el.models.load(tmp_path)):
        assert labels_of(model) == ["bread", "cloth", "sea"]
        assert_allclose(probabilities(model), probabilities(tuned), atol=1e-5)
    assert not (tmp_path / "adapter_labels.json").exists()
    with pytest.raises(el.Error, match="has no head"):
        bert.classify("the model that was given")


def test_labels_that_do_not_fit_the_head_are_refused(base, trained, tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / name).write_bytes((trained[1] / name).read_bytes())
    write_json(tmp_path / "adapter_labels.json", {"labels": ["a", "b"]})
    with pytest.raises(el.Error, match="a name for each of the 3 labels"):
        el.models.load(base, adapter=tmp_path)


@pytest.mark.parametrize(
    ("given", "names", "remark"),
    [
        (["sea", "cloth"], ["bread", "cloth", "sea"], "No text that is trained on has the label 'bread'"),
        (["SEA", "Cloth", "bread"], ["bread", "Cloth", "SEA"], ""),
        ([2, 0, 1], ["0", "1", "2"], "numbers of the classifier's own, which were 'bread', 'cloth', 'sea'"),
    ],
)
def test_a_head_goes_on_with_labels_that_it_knows(trained, capsys, given, names, remark):
    tuned = el.finetune(trained[0], with_labels(*given), **UNCHANGED)
    assert labels_of(tuned) == names and remark in capsys.readouterr().err
    assert_allclose(probabilities(tuned), probabilities(trained[0]), atol=1e-5)


def test_other_labels_get_a_new_last_layer_from_the_seed(trained, capsys):
    rows = with_labels("b", 10, 9, -1, "a")
    first, again, other = (el.finetune(trained[0], rows, seed=seed, **UNCHANGED) for seed in (0, 0, 1))
    assert "gets a new last layer" in capsys.readouterr().err
    assert labels_of(first) == ["-1", "9", "10", "a", "b"]
    assert probabilities(first) == probabilities(again)
    assert np.abs(np.subtract(probabilities(first), probabilities(other))).max() > 1e-3
    assert_allclose(first.embed(TEXTS), trained[0].embed(TEXTS), atol=1e-5)


def test_a_label_that_the_split_holds_out_is_still_a_label(bert, capsys):
    tuned = el.finetune(bert, with_labels("a", "b", "c"), eval_split=0.3, **UNCHANGED)
    assert labels_of(tuned) == ["a", "b", "c"] and "No text that is trained on has" in capsys.readouterr().err


BARE_PAIRS = [{"anchor": pair["anchor"], "positive": pair["positive"]} for pair in PAIRS]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (with_labels("a", "a"), {}, "every text has the label 'a'"),
        (LABELLED, {"eval_data": with_labels("sea", "sky")}, "held-out data has the label 'sky', which the training"),
        (LABELLED, {"eval_data": PAIRS}, "data has labels and eval_data has pairs"),
        (LABELLED, {"method": "dpo"}, "--method dpo is for a language model"),
        (BARE_PAIRS, {"batch_size": 1}, "--batch-size 1 leaves data without negatives"),
        (BARE_PAIRS[:1], {}, "data has only one pair"),
        (BARE_PAIRS, {"eval_data": BARE_PAIRS[:1]}, "eval_data has only one pair"),
        ([pair | {"positive": "yes"} for pair in BARE_PAIRS], {}, "the same positive in every pair"),
    ],
)
def test_data_that_can_teach_nothing_is_refused(bert, tmp_path, rows, options, message):
    with pytest.raises(el.Error, match=message):
        el.finetune(bert, rows, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_text_that_is_all_prompt_is_refused(tmp_path):
    base = write_pipeline(tmp_path, include_prompt=False, prompts={"query": "a long question: "})
    with pytest.raises(el.Error, match=r"data\[0\]: the text has no token after its prompt"):
        el.finetune(base, PAIRS, max_length=5)


def expected_loss(model, anchor, positive, *negatives):
    query, *candidates = model.embed([anchor, positive, *negatives], normalize=True).astype(np.float64)
    scores = 20 * (candidates @ query)
    return np.logaddexp.reduce(scores) - scores[0]


def test_a_known_positive_is_no_negative(bert):
    pairs = [("loom", "weft"), ("loom", "warp"), ("thread", "weft"), ("tide", "loom")]
    contests = [
        ("loom", "weft"),
        ("loom", "warp"),
        ("thread", "weft", "warp", "loom"),
        ("tide", "loom", "weft", "warp", "weft"),
    ]
    loss, _ = loss_and_gradients(bert, [{"anchor": anchor, "positive": positive} for anchor, positive in pairs])
    assert loss == pytest.approx(np.mean([expected_loss(bert, *contest) for contest in contests]), rel=1e-4)


def test_negatives_come_from_one_batch_of_a_step(bert):
    (a, b), (c, d) = (pair.values() for pair in BARE_PAIRS[:2])
    loss, _ = loss_and_gradients(bert, BARE_PAIRS[:3], batch_size=2, grad_accum=2)
    assert loss == pytest.approx((expected_loss(bert, a, b, d) + expected_loss(bert, c, d, b) + 0) / 3, rel=1e-4)


def test_an_embedder_learns_with_its_dense_module(tmp_path):
    base, out = write_pipeline(tmp_path / "base"), tmp_path / "out"
    tuned = el.finetune(base, PAIRS, out, steps=50, lr=3e-3, eval_data=PAIRS)
    first, *_, last = log(out)
    assert last["eval_loss"] < first["loss"] / 10 and last["eval_accuracy"] == 1
    assert (out / "2_Dense/model.safetensors").read_bytes() != (base / "2_Dense/model.safetensors").read_bytes()
    assert_array_equal(el.models.load(base, adapter=out).embed(TEXTS), tuned.embed(TEXTS))


class ThreadedReplica(Replicas):
    def __init__(self, index, items, barrier):
        self.index, self.count, self._items, self._barrier = index, len(items), items, barrier

    def exchange(self, activity, item):
        self._items[self.index] = item
        self._barrier.wait(60)
        return list(self._items)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "count"), [(LABELLED, 2), (PAIRS, 2), (BARE_PAIRS[:2], 5)])
def test_the_shares_of_replicas_add_up(trained, rows, count):
    items, barrier = [None] * count, threading.Barrier(count)

    def share(index):
        return loss_and_gradients(trained[0], rows, ThreadedReplica(index, items, barrier), lora_dropout=0.3)

    with ThreadPoolExecutor(count) as pool:
        shares = list(pool.map(share, range(count)))
    total = el.tree.map(lambda *parts: sum(parts), *shares)
    assert_same_step(total, loss_and_gradients(trained[0], rows, lora_dropout=0.3))


@pytest.mark.slow
def test_two_ranks_share_their_negatives(tmp_path):
    pytest.importorskip("mpi4py")
    base, data = write_pipeline(tmp_path / "base"), tmp_path / "pairs.json"
    write_json(data, PAIRS)
    one = el.finetune(base, data, tmp_path / "one", steps=3, lr=1e-3, batch_size=3, eval_data=data)
    options = "--steps", 3, "--lr", 1e-3, "--batch-size", 3, "--eval-data", data, "--out", tmp_path / "two"
    succeed(*[command("finetune", base, "--data", data, *options)] * 2)
    for got, wanted in zip(log(tmp_path / "two"), log(tmp_path / "one"), strict=True):
        assert got == pytest.approx(wanted, rel=1e-3)
    assert_allclose(el.models.load(base, adapter=tmp_path / "two").embed(TEXTS), one.embed(TEXTS), atol=1e-4)


@EITHER_TASK
def test_packs_and_recomputing_change_no_gradient_but_dropout_does(trained, monkeypatch, rows):
    wanted = loss_and_gradients(trained[0], rows, lora_dropout=0.3)
    assert wanted[0] != pytest.approx(loss_and_gradients(trained[0], rows)[0], rel=1e-3)
    monkeypatch.setattr(pooled, "PACK_TOKENS", 30)
    monkeypatch.setattr(ranking, "_ANCHORS_AT_ONCE", 3)
    monkeypatch.setattr(embeddings, "fits_one_pack", lambda *_: False)
    assert_same_step(loss_and_gradients(trained[0], rows, lora_dropout=0.3, recompute=True), wanted)


@EITHER_TASK
def test_a_run_resumes_bit_for_bit(tmp_path, monkeypatch, rows):
    base, options = write_pipeline(tmp_path / "base"), {"steps": 4, "lr": 1e-2, "batch_size": 3, "lora_dropout": 0.1}
    monkeypatch.setattr(embeddings, "fits_one_pack", lambda texts, _: len(texts) < 4)
    el.finetune(base, rows, tmp_path / "whole", **options)
    steps = Run.steps
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "steps", lambda run, _: steps(run, lambda: run.step == 2))
        el.finetune(base, rows, tmp_path / "broken", **options)
    assert len(log(tmp_path / "broken")) == 2
    el.finetune(base, rows, tmp_path / "broken", resume=True)
    for path in [*(tmp_path / "whole").rglob("*model.safetensors"), tmp_path / "whole/log.jsonl"]:
        assert (tmp_path / "broken" / path.relative_to(tmp_path / "whole")).read_bytes() == path.read_bytes()


@pytest.mark.slow
@EITHER_TASK
def test_shards_train_as_one_does(tmp_path, rows):
    base = write_pipeline(tmp_path / "base")
    one, two = (loss_and_gradients(el.models.load(base, shards=shards), rows, full=True) for shards in (1, 2))
    assert_same_step(two, one)


def test_a_quantised_base_gives_the_adapter_that_it_trained(base, tmp_path):
    tuned = el.finetune(base, LABELLED, tmp_path, quantize="q8_0", steps=20, lr=1e-2, batch_size=6)
    assert log(tmp_path)[-1]["loss"] < 0.5
    assert probabilities(el.models.load(base, "q8_0", adapter=tmp_path)) == probabilities(tuned)


@pytest.mark.slow
def test_a_language_model_that_also_embeds_learns_its_texts_as_it_always_did(tmp_path):
    (write_checkpoint(tmp_path) / "1_Pooling").mkdir()
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    write_json(tmp_path / "modules.json", modules)
    write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": "lasttoken"})
    assert hasattr(el.finetune(tmp_path, LABELLED, steps=1), "generate")
    assert hasattr(el.finetune(tmp_path, LABELLED, steps=1, columns={"label": "label"}), "classify")


def test_a_dense_modules_matrix_decays(tmp_path):
    base = write_pipeline(tmp_path / "base")
    el.finetune(base, PAIRS, tmp_path / "out", steps=1, lr=1e-6, weight_decay=5e5)
    before, after = (el.load(folder / "2_Dense/model.safetensors") for folder in (base, tmp_path / "out"))
    assert_allclose(after["linear.weight"], before["linear.weight"] / 2, atol=2e-6)
