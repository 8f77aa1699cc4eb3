"""Packed steps against Transformers on padded batches."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

import einloom as el
from tests.support.checkpoints import VOCAB
from tests.support.families import family_folder, peer_of
from tests.support.training import Steps, examples_of

IDS = np.random.default_rng(0).integers(0, VOCAB, (4, 30))
IDS[1, :17], IDS[3, :5] = IDS[0, :17], IDS[0, :5]
LENGTHS = np.array([[30], [21], [2], [26]])
LABELS = np.where((np.arange(30) >= np.array([[0], [9], [1], [11]])) & (np.arange(30) < LENGTHS), IDS, -100)
EXAMPLES = examples_of(*([row[:length] for row, (length,) in zip(rows, LENGTHS)] for rows in (IDS, LABELS)))


def peer_loss(peer):
    loss = peer(torch.tensor(IDS), labels=torch.tensor(LABELS)).loss
    loss.backward()
    return loss.item(), torch.nn.utils.clip_grad_norm_(peer.parameters(), 1).item()


def test_full_training_follows_pytorch(tied_folder):
    ours = el.optim.adamw(1e-2, eps=1e-4, weight_decay=0, clip_norm=1)
    steps = Steps(el.models.load(tied_folder), 1e-2, optimizer=ours, full=True, weight_decay=2.0)
    peer = AutoModelForCausalLM.from_pretrained(tied_folder, dtype=torch.float32)
    matrices, norms = ([p for p in peer.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": norms, "weight_decay": 0}], 1e-2, eps=1e-4, weight_decay=2
    )
    for _ in range(3):
        wanted, figures = peer_loss(peer), steps.take(EXAMPLES)
        optimizer.step()
        optimizer.zero_grad()
        assert_allclose([figures["loss"], figures["grad_norm"]], wanted, rtol=1e-4)
    for name, weight in peer.named_parameters():
        assert_allclose(steps.trainer.trained[name], weight.detach(), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "gpt_oss", "lfm2", "qwen3_5"])
def test_packing_keeps_each_examples_positions_window_and_state(family):
    folder = family_folder(family)
    figures = Steps(el.models.load(folder), full=True).take(EXAMPLES)
    assert_allclose([figures["loss"], figures["grad_norm"]], peer_loss(peer_of(folder).requires_grad_()), rtol=1e-4)
