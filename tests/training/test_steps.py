"""Packing, dropout and the update, against each example alone in the reference interpreter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._training.decoders import packing
from einloom._training.modes import token_keys
from einloom._training.schedule import rate_schedule
from einloom._training.settings import RunSettings
from einloom.models._architecture.dropout import LoraDropout
from tests.support.checkpoints import VOCAB
from tests.support.models import tiny_folder, tiny_model
from tests.support.training import Steps, examples_of

START = [5, 6, 7, 8, 9, 10]
# Some share a start, one is the start of another, and two are the same.
SEQUENCES = [[*START, 1, 2, 3], [11, 12], [*START, 4], START, [*START[:2], 20, 21, 22], [*START, 4]]
EXAMPLES = examples_of(
    SEQUENCES, [[-100] * (n % 2 * (len(s) - 1)) + s[n % 2 * (len(s) - 1) :] for n, s in enumerate(SEQUENCES)]
)


def test_tokens_that_examples_begin_with_are_computed_once():
    pack = packing.packed(EXAMPLES, tiny_model()._architecture, RunSettings(), 0)
    assert sorted(pack.tokens.ids.numpy()) == sorted([*START, 1, 2, 11, 20, 21])
    assert pack.tokens.ids.numpy()[pack.tokens.tokens].tolist() == [token for ids in SEQUENCES for token in ids[:-1]]


@pytest.mark.parametrize("batch_size", [1, 2, 6])
def test_packs_have_the_loss_and_gradients_of_each_example_alone(batch_size):
    model, counts = tiny_model(), [packing.target_count(example) for example in EXAMPLES]

    def mean_loss(params):
        losses = (model.loss(params, ids[None], labels[None]) for ids, labels in EXAMPLES)
        return sum(loss * count for loss, count in zip(losses, counts)) / sum(counts)

    loss, grads = el.value_and_grad(mean_loss)({name: x.astype("float32") for name, x in model.params.items()})
    steps = Steps(model, full=True, batch_size=batch_size)
    figures = steps.take(EXAMPLES)
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
    el.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), steps.descent(), grads)


def test_packs_hold_every_example_once_and_stay_within_their_bounds():
    rng, context = np.random.default_rng(0), 1200
    for _ in range(50):
        starts = rng.integers(0, VOCAB, (2, context))
        lengths = rng.integers(2, rng.choice([5, 200, context]), (rng.integers(1, 200), 2))
        rows = [[np.append(starts[n % 2, : n - 1], rng.integers(VOCAB)) for n in pair] for pair in lengths]
        pairs = [examples_of(pair) for pair in rows]
        packs = packing.in_packs(pairs, lambda pair: pair, 4096, tiny_model()._architecture)
        assert sorted(id(pair) for pack in packs for pair in pack) == sorted(map(id, pairs))
        longest = max(sum(len(example.ids) for pair in pack for example in pair) for pack in packs)
        assert longest <= packing.pack_bounds(context)["seq"]


@pytest.mark.parametrize(("full", "batch_size"), [(False, 4), (True, 4), (True, 1)])
def test_steps_compile_once_work_in_place_and_leave_packed_weights_packed(full, batch_size):
    def blocks(*trees):
        found = [weight._value.stored().host_bytes() for weight in el.tree.flatten(trees)[0] if weight.ndim]
        return {block.address: block.layout for block in found}

    model = el.models.load(tiny_folder())
    before = model.logits([START]).numpy()
    steps = Steps(model, optimizer=el.optim.adamw(clip_norm=1), full=full, batch_size=batch_size)
    trainer = steps.trainer
    steps.take(EXAMPLES[:4])
    frozen, trained, traces = (
        blocks(trainer.frozen),
        blocks(trainer.trained, trainer.state, trainer._sums),
        el.stats().traces,
    )
    steps.take(EXAMPLES[1:3])
    assert el.stats().traces == traces and blocks(trainer.trained, trainer.state, trainer._sums) == trained
    assert (full or any(frozen.values())) and blocks(trainer.frozen) == frozen
    assert np.array_equal(model.logits([START]), before)


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    settings, ids = RunSettings(lora_dropout=0.25), np.zeros(400, np.int32)

    def mask(step, layer):
        dropout = LoraDropout(0.25, el.tensor(token_keys([ids], settings, step), names=("seq",)))
        ones = el.ones((400, 4, 50), names=("seq", "head", "dim"))
        eager, compiled = (
            f(lambda x: dropout.applied(layer, x, {"head": 4, "dim": 50}))(ones) for f in (lambda f: f, el.jit)
        )
        assert np.array_equal(eager, compiled) and set(np.unique(eager)) == {0, np.float32(4 / 3)}
        return eager.transpose("seq", "head", "dim").numpy().reshape(400, -1) == 0

    first = mask(0, "a")
    assert first.mean() == pytest.approx(0.25, abs=0.005)
    for other in (mask(1, "a"), mask(0, "b"), np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, 50, 1)):
        assert (first & other).mean() == pytest.approx(0.25**2, abs=0.003)


def test_dropout_does_not_depend_on_packing_or_recomputing():
    def second_step(**settings):
        steps = Steps(tiny_model(), lr=0.1, lora_targets=("all-linear", "lm_head"), **settings)
        steps.take(EXAMPLES)
        return list(steps.take(EXAMPLES).values())

    wanted = second_step(lora_dropout=0.3, batch_size=6)
    assert_allclose(second_step(lora_dropout=0.3, batch_size=1, recompute=True), wanted, rtol=1e-4)
    assert not np.allclose(second_step(batch_size=6), wanted, rtol=1e-3)


@pytest.mark.parametrize(
    ("schedule", "warmup", "shares"),
    [
        ("constant", 0, [1, 1, 1, 1]),
        ("constant", 8, [1 / 8, 2 / 8, 3 / 8, 4 / 8]),
        ("linear", 0, [1, 3 / 4, 2 / 4, 1 / 4]),
        ("linear", 0.5, [1 / 2, 1, 2 / 3, 1 / 3]),
        ("cosine", 2, [1 / 2, 1, 3 / 4, 1 / 4]),
    ],
)
def test_schedules(schedule, warmup, shares):
    rate = rate_schedule(RunSettings(lr=0.5, schedule=schedule, warmup=warmup), 4)
    for each in (rate, el.jit(rate)):
        assert_allclose(
            [each(el.tensor(taken, dtype="int32")).item() for taken in range(4)], np.multiply(shares, 0.5), 1e-6
        )
