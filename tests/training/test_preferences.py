"""DPO, against its formula on the engine's logprobs."""

import numpy as np
import pytest

import einloom as el
from einloom._training.data.preferences import read_preferences
from einloom._training.data.source import DataSource
from tests.support.chats import ASK, REPLY
from tests.support.models import tiny_folder, tiny_model
from tests.support.training import log, logged

PAIRS = [
    {
        "prompt": [ASK | {"content": f"Tide {n}?"}],
        "chosen": [REPLY],
        "rejected": [REPLY | {"content": "High" + "!" * n}],
    }
    for n in range(5)
]


def margins(tuned, reference, beta):
    def gain(example):
        is_learnt = example.labels[1:] != -100
        return (tuned.score(example.ids) - reference.score(example.ids))[is_learnt].sum()

    pairs = read_preferences(DataSource(PAIRS), reference._prompts, None).examples
    return beta * np.array([gain(pair.chosen) - gain(pair.rejected) for pair in pairs])


@pytest.mark.parametrize("full", [False, True], ids=["LoRA", "full"])
def test_the_loss_is_that_of_the_margins_over_the_first_model(tmp_path, full):
    options = {"steps": 6, "lr": 3e-4 if full else 3e-3, "beta": 0.2, "batch_size": 2, "eval_data": PAIRS}
    tuned = el.finetune(tiny_model(), PAIRS, tmp_path, method="dpo", full=full, **options)
    first, last, wanted = log(tmp_path)[0], log(tmp_path)[-1], margins(tuned, tiny_model(), 0.2)
    assert first["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert last["eval_loss"] == pytest.approx(np.logaddexp(0, -wanted).mean(), abs=1e-4) and last["eval_loss"] < 0.5
    assert last["eval_margin"] == pytest.approx(wanted.mean(), abs=1e-3) and last["eval_accuracy"] == 1


def test_an_adapter_that_is_trained_further_is_its_own_reference(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    start = el.finetune(tiny_model(), [{"messages": [ASK, REPLY]}], first, steps=3, lr=0.01)
    options = {"method": "dpo", "adapter": first, "lr": 3e-3}
    tuned = el.finetune(tiny_folder(), PAIRS, second, steps=3, eval_data=PAIRS, **options)
    assert logged(second)[0] == pytest.approx(np.log(2), abs=1e-5)
    assert log(second)[-1]["eval_margin"] == pytest.approx(margins(tuned, start, 0.1).mean(), abs=1e-3)

    el.finetune(tiny_model(), [{"messages": [ASK, REPLY]}], first, steps=4, resume=True)
    with pytest.raises(el.CheckpointError, match="starting weights"):
        el.finetune(tiny_folder(), PAIRS, second, steps=4, resume=True, **options)
