import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

import einloom as el
from einloom._training.step import Trainer, make_batch
from tests.support.checkpoints import VOCAB
from tests.support.models import tiny_folder

IDS = np.random.default_rng(0).integers(0, VOCAB, (4, 12))
LABELS = np.where(np.arange(12) >= np.array([[0], [9], [3], [11]]), IDS, -100)


def test_full_training_follows_pytorch(tied_folder):
    trainer = Trainer(el.models.load(tied_folder), el.optim.adamw(1e-2, eps=1e-4, clip_norm=1))
    peer = AutoModelForCausalLM.from_pretrained(tied_folder, dtype=torch.float32)
    optimizer = torch.optim.AdamW(peer.parameters(), 1e-2, eps=1e-4)
    for _ in range(3):
        loss = peer(torch.tensor(IDS), labels=torch.tensor(LABELS)).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        assert_allclose(trainer.step([make_batch(IDS, LABELS)]), [loss.item(), norm.item()], rtol=1e-4)
    for name, weight in peer.named_parameters():
        assert_allclose(trainer.trained[name], weight.detach(), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("full", [False, True])
def test_accumulating_unequal_batches_equals_the_one_large_batch(full):
    model = el.models.load(tiny_folder())
    model = model if full else model._with_new_adapter(4, 8, ["all-linear"], 0)
    whole, parts = (Trainer(model, el.optim.sgd(0.05, momentum=0.5)) for _ in range(2))
    for _ in range(2):
        wanted = whole.step([make_batch(IDS, LABELS)])
        got = parts.step([make_batch(IDS[rows], LABELS[rows]) for rows in (slice(1), slice(1, 4))])
        assert_allclose(got, wanted, rtol=1e-5)
    el.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), parts.trained, whole.trained)


def test_a_step_is_one_native_call_in_place_and_leaves_packed_weights_packed():
    def blocks(*trees):
        found = [weight._value.stored().host_bytes() for weight in el.tree.flatten(trees)[0] if weight.ndim]
        return {block.address: block.layout for block in found}

    model = el.models.load(tiny_folder())
    before = model.logits(IDS).numpy()
    trainer = Trainer(model._with_new_adapter(4, 8, ["all-linear"], 0), el.optim.adamw(clip_norm=1))
    trainer.step([make_batch(IDS)])
    frozen, trained, counts = blocks(trainer.frozen), blocks(trainer.trained, trainer.state), el.stats()
    trainer.step([make_batch(IDS[:3, :7])])
    assert (el.stats().native_calls, el.stats().traces) == (counts.native_calls + 1, counts.traces)
    assert any(frozen.values()) and blocks(trainer.frozen) == frozen
    assert blocks(trainer.trained, trainer.state) == trained
    assert np.array_equal(model.logits(IDS), before)
