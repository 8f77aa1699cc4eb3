"""`el.finetune`: what it takes, what it gives, and what it leaves alone."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einloom as el
from tests.support.chats import ASK, REPLY
from tests.support.commands import refusal, succeed
from tests.support.models import tiny_folder, tiny_model
from tests.support.slow import slow_but
from tests.support.training import contents, log

IDS = [[1, 2, 3]]
RECORDS = [{"prompt": f"{n} squared is", "completion": f" {n * n}"} for n in range(6)]


def test_the_command_is_the_function(data, tmp_path):
    records = map(json.loads, data.read_text().splitlines())
    tuned = el.finetune(tiny_folder(), records, tmp_path / "function", lr=0.01, lora_targets="q_proj, v_proj")
    options = "--lr", 0.01, "--lora-targets", "q_proj", "--lora-targets", "v_proj"
    succeed("finetune", tiny_folder(), "--data", data, "--out", tmp_path / "command", *options)
    assert contents(tmp_path / "function") == contents(tmp_path / "command")
    stored = el.models.load(tiny_folder(), adapter=tmp_path / "command")
    assert np.array_equal(tuned.score(IDS[0]), stored.score(IDS[0]))


@pytest.mark.parametrize("full", [False, True], ids=["LoRA", "full"])
def test_a_loaded_model_is_left_as_it_is_and_nothing_is_written(tmp_path, monkeypatch, full):
    monkeypatch.chdir(tmp_path)
    model, options = tiny_model(), {"full": full, "steps": 25, "lr": 0.01}
    before = model.logits(IDS).numpy(), model.generate("Tide?", max_tokens=4).tokens
    with ThreadPoolExecutor(1) as pool:
        tuned = pool.submit(el.finetune, model, [{"messages": [ASK, REPLY]}], **options).result()
    assert tuned.generate([ASK]).text == REPLY["content"] and not os.listdir()
    learnt = tuned.logits(IDS).numpy()
    further = el.finetune(tuned, RECORDS, full=full)
    assert np.array_equal(tuned.logits(IDS), learnt) and not np.array_equal(further.logits(IDS), learnt)
    assert np.array_equal(model.logits(IDS), before[0]) and model.generate("Tide?", max_tokens=4).tokens == before[1]
    tuned.save("saved")
    np.testing.assert_allclose(el.models.load("saved").logits(IDS), learnt, atol=1e-4)


def test_weights_that_are_not_the_files_are_not_taken_for_them(tmp_path, capsys):
    el.finetune(tiny_model(), RECORDS, tmp_path, steps=1)
    other = tiny_model().with_params({name: -weight for name, weight in tiny_model().params.items()})
    with pytest.raises(el.CheckpointError, match="starting weights"):
        el.finetune(other, RECORDS, tmp_path, steps=2, resume=True)
    assert "save it too" not in capsys.readouterr().err
    el.finetune(other, RECORDS, tmp_path / "other", steps=1)
    assert "save it too" in capsys.readouterr().err


@pytest.mark.parametrize("full", [False, True], ids=["LoRA", "full"])
def test_the_best_checkpoint_is_kept_while_the_run_goes_on(tmp_path, capsys, full):
    held_out = [{"prompt": "7 squared is", "completion": " 49"}]
    options = {"full": full, "lr": 0.03, "save_every": 2, "schedule": "constant", "warmup": 0, "keep_best": True}
    tuned = el.finetune(tiny_model(), RECORDS, tmp_path / "out", steps=30, eval_data=held_out, **options)
    _, step = min((entry["eval_loss"], entry["step"]) for entry in log(tmp_path / "out") if "eval_loss" in entry)
    assert step < 30 and f"weights of step {step}," in capsys.readouterr().err
    stopped = el.finetune(tiny_model(), RECORDS, tmp_path / "stopped", steps=step, eval_data=held_out, **options)
    stored = el.models.load(tmp_path / "out") if full else el.models.load(tiny_folder(), adapter=tmp_path / "out")
    assert np.array_equal(tuned.logits(IDS), stopped.logits(IDS)) and np.array_equal(
        tuned.logits(IDS), stored.logits(IDS)
    )
    el.finetune(tiny_model(), RECORDS, tmp_path / "stopped", steps=30, eval_data=held_out, resume=True)
    assert contents(tmp_path / "stopped") == contents(tmp_path / "out")
    with pytest.raises(el.CheckpointError, match="held-out data is not"):
        el.finetune(tiny_model(), RECORDS, tmp_path / "out", eval_data=RECORDS, resume=True)


PAIRS = [{"prompt": f"{n} is", "chosen": " small", "rejected": f" {n}"} for n in range(6)]
GRPO = {"method": "grpo", "reward": lambda text, _: len(text), "group": 3, "max_tokens": 4, "beta": 0.1}
KINDS = {
    "options": (RECORDS, {"lora_dropout": 0.2, "weight_decay": 0.1, "keep_best": True, "recompute": True}),
    "dpo": (PAIRS, {"method": "dpo"}),
    "full dpo": (PAIRS, {"method": "dpo", "full": True}),
    "grpo": (RECORDS, GRPO),
    "full grpo": (RECORDS, GRPO | {"full": True}),
}


@pytest.mark.parametrize("kind", slow_but(KINDS, "grpo"))
def test_every_method_resumes_bit_for_bit(tmp_path, monkeypatch, kind):
    (records, options), out = KINDS[kind], tmp_path / "out"
    options = options | {"steps": 5, "save_every": 2, "batch_size": 2, "lr": 1e-3, "eval_split": 0.3}

    def copy_then_sync(descriptor, sync=os.fsync):
        """What kill -9 would leave just before the checkpoint of step 4."""
        if (out / "log.jsonl").exists() and len(log(out)) == 4 and not (tmp_path / "killed").exists():
            shutil.copytree(out, tmp_path / "killed")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", copy_then_sync)
    el.finetune(tiny_folder(), records, out, **options)
    assert el.load(tmp_path / "killed/checkpoint/state.safetensors")["step"] == 2
    el.finetune(tiny_folder(), records, tmp_path / "killed", resume=True, threads=1, reward=options.get("reward"))
    assert contents(tmp_path / "killed") == contents(out)
    if rate := options.get("lora_dropout"):
        assert json.loads((out / "adapter_config.json").read_text())["lora_dropout"] == rate


def test_a_preview_trains_and_writes_nothing(data, tmp_path):
    command = "finetune", tiny_folder(), "--data", data
    shown = succeed(*command, "--preview").stdout
    assert "0 squared is" in shown and shown == succeed(*command, "--preview", "--out", tmp_path / "out").stdout
    assert not (tmp_path / "out").exists() and "--out" in refusal(*command)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"learning_rate": 1e-3}, "did you mean lr"),
        ({"epoch": 1}, "did you mean epochs"),
        ({"steps": 0}, "--steps must be"),
        ({"steps": 2.0}, "whole number"),
        ({"batch_size": True}, "whole number"),
        ({"lr": "1e-3"}, "--lr must be"),
        ({"lr": 10**400}, "--lr must be"),
        ({"full": "no"}, "True or False"),
        ({"method": "ppo"}, "sft, dpo or grpo"),
        ({"method": "dpo", "beta": 0}, "learns nothing"),
        ({"method": "grpo", "reward": 3}, "must be a function"),
        ({"method": "grpo", "reward": len, "group": 1}, "from 2"),
        ({"method": "grpo", "reward": len, "lora_dropout": 0.1}, "sft or dpo"),
        ({"beta": 0.1}, "dpo or grpo"),
        ({"warmup": 1.5}, "--warmup"),
        ({"lora_dropout": 1}, "below 1"),
        ({"lora_dropout": 0.1, "full": True}, "does not apply"),
        ({"lora_targets": [1]}, "names of layers"),
        ({"keep_best": True}, "needs held-out data"),
        ({"eval_split": 0.5, "eval_data": RECORDS}, "not both"),
        ({"quantize": "q8_0"}, "loaded already"),
    ],
)
def test_bad_options_name_their_cause(tmp_path, options, cause):
    with pytest.raises(el.Error, match=cause):
        el.finetune(tiny_model(), RECORDS, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_other_bad_arguments():
    with pytest.raises(el.Error, match="needs out"):
        el.finetune(tiny_model(), RECORDS, resume=True)
    with pytest.raises(el.Error, match="not dict"):
        el.finetune(tiny_model().params, RECORDS)
