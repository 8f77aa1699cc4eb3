"""Nothing is lost: not to Ctrl-C, kill -9, a full disk, a diverging loss or a second run in the same folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import einloom as el
from einloom._training.run_folder import RunFolder
from einloom._training.step import Trainer
from tests.support.chats import ASK, REPLY
from tests.support.checkpoints import TEMPLATE, random_weights, write_checkpoint
from tests.support.commands import refusal, run, succeed
from tests.support.models import tiny_folder
from tests.support.training import contents, log


@pytest.fixture
def finetune(data):
    return lambda out, *options: ("finetune", tiny_folder(), "--data", data, "--out", out, *options)


def saved_step(out):
    return RunFolder(out).saved().step


def start_and_wait_for_step(arguments, out, step):
    command = [sys.executable, "-m", "einloom", *map(str, arguments)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while not (out / "log.jsonl").exists() or (out / "log.jsonl").read_text().count("\n") < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)
    return process


def test_a_run_learns_and_reports(finetune, data, tmp_path):
    out = tmp_path / "out"
    done = succeed(*finetune(out, "--epochs", 10, "--lr", 0.02, "--eval-data", data, "--save-every", 20))
    entries = log(out)
    assert [entry["step"] for entry in entries] == list(range(1, 31)) and all(entry["lr"] > 0 for entry in entries)
    assert [entry["step"] for entry in entries if "eval_loss" in entry] == [20, 30]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG") and "11 examples" in done.stderr and not done.stdout
    report = succeed("eval", tiny_folder(), "--adapter", out, "--data", data).stdout
    before, after = (float(line.split()[2]) for line in report.splitlines())
    assert after == pytest.approx(entries[-1]["eval_loss"], abs=1e-5) and after < before / 3


def test_accumulation_takes_the_same_steps_as_large_batches(finetune, tmp_path):
    for size, count in ((6, 1), (2, 3)):
        succeed(*finetune(tmp_path / str(size), "--steps", 4, "--batch-size", size, "--grad-accum", count))
    np.testing.assert_allclose(*[[entry["loss"] for entry in log(tmp_path / size)] for size in "62"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [("--grad-accum", 2), ("--full",)], ids=["LoRA", "full"])
def test_killed_or_interrupted_it_resumes_bit_for_bit(finetune, tmp_path, kind):
    options, out = (*kind, "--steps", 400, "--save-every", 7, "--lr", 1e-3), tmp_path / "broken"
    succeed(*finetune(tmp_path / "unbroken", *options))
    with start_and_wait_for_step(finetune(out, *options), out, 14) as process:
        process.kill()
    with start_and_wait_for_step(finetune(out, "--resume", "--threads", 1), out, 40) as process:
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.stderr.read() and process.wait() == 130
    assert 40 <= saved_step(out) == log(out)[-1]["step"] < 400
    succeed(*finetune(out, *options, "--resume"))
    assert contents(out) == contents(tmp_path / "unbroken")


@pytest.mark.slow
def test_dying_at_any_write_loses_nothing(finetune, tmp_path, monkeypatch):
    options, snapshots, sync = ("--steps", 4, "--save-every", 2), [], os.fsync

    def snapshot_then_sync(descriptor):
        """What kill -9 would leave at this moment."""
        snapshots.append(shutil.copytree(tmp_path / "out", tmp_path / f"killed-{len(snapshots)}"))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", snapshot_then_sync)
        succeed(*finetune(tmp_path / "out", *options))
    assert len(snapshots) > 8
    for out in snapshots:
        if (out / "log.jsonl").exists():
            with (out / "log.jsonl").open("a") as file:
                file.write('{"step": 1, "lo')
        succeed(*finetune(out, *options, "--resume"))
        assert contents(out) == contents(tmp_path / "out")


@pytest.mark.parametrize("poisoned_step", [3, 4], ids=["seen in the next loss", "just before a checkpoint"])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(
    finetune, tmp_path, monkeypatch, poisoned_step
):
    def step(self, batches, take=Trainer.step):
        result = take(self, batches)
        if self.state["step"].item() == poisoned_step:
            self.trained = el.tree.map(lambda weight: weight * 1e30, self.trained)
        return result

    monkeypatch.setattr(Trainer, "step", step)
    out = tmp_path / "out"
    message = refusal(*finetune(out, "--steps", 9, "--save-every", 2))
    assert "not finite" in message and "checkpoint of step 2" in message and saved_step(out) == 2
    assert np.isfinite(el.models.load(tiny_folder(), adapter=out).logits([[1, 2]])).all()
    assert np.isfinite([entry["loss"] for entry in log(out)]).all()


def test_an_occupied_folder_is_left_as_it_is(finetune, tmp_path):
    out, foreign = tmp_path / "out", write_checkpoint(tmp_path / "model")
    succeed(*finetune(out))
    before = contents(out), contents(foreign)
    assert "--resume" in refusal(*finetune(out))
    for place in (foreign, foreign / "config.json"):
        assert "not empty" in refusal(*finetune(place)) and "not empty" in refusal(*finetune(place, "--resume"))
    with RunFolder(out).claimed(resume=True):
        assert "another process" in refusal(*finetune(out, "--resume"))
    assert (contents(out), contents(foreign)) == before


def test_only_the_length_of_a_run_may_change(finetune, data, tmp_path):
    out, other = tmp_path / "out", write_checkpoint(tmp_path / "model", random_weights(seed=1))
    succeed(*finetune(out, "--steps", 2, "--lora-rank", 2))
    assert "--lora-rank 2, not 8" in refusal(*finetune(out, "--resume", "--lora-rank", 8))
    assert "already taken 2" in refusal(*finetune(out, "--resume", "--steps", 1))
    assert "the model is not" in refusal("finetune", other, *finetune(out, "--resume")[2:])
    assert "the precision is not" in refusal(*finetune(out, "--resume", "--precision", "bfloat16"))
    succeed(*finetune(out, "--resume", "--epochs", 1))
    assert [entry["step"] for entry in log(out)] == [1, 2, 3]
    data.write_text(data.read_text().replace("!", "?"))
    assert "the data is not" in refusal(*finetune(out, "--resume"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--steps", 1, "--epochs", 1), "not both"),
        (("--full", "--lora-rank", 4), "--lora-rank"),
        (("--lr", "nan"), "--lr"),
        (("--lora-targets", "query"), "q_proj"),
        (("--max-length", 5000), "context length"),
        (("--eval-data", "absent.jsonl"), "absent.jsonl"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(finetune, tmp_path, options, cause):
    assert cause in refusal(*finetune(tmp_path / "out", *options)) and not (tmp_path / "out").exists()


def test_a_checkpoint_of_format_1_resumes(finetune, tmp_path):
    """The fixture is step 2 of this run. Never write it again: every later version must open it."""
    out, options = tmp_path / "out", ("--steps", 4, "--lora-rank", 1, "--lora-targets", "v_proj", "--lr", 0.01)
    (out / "checkpoint").mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "fixtures" / "training-version-1.safetensors", RunFolder(out).checkpoint)
    succeed(*finetune(out, "--resume"))
    succeed(*finetune(tmp_path / "fresh", *options))
    assert [entry["step"] for entry in log(out)] == [3, 4]
    adapters = [el.load(folder / "adapter_model.safetensors") for folder in (out, tmp_path / "fresh")]
    el.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *adapters)


@pytest.mark.parametrize(("content", "cause"), [({"version": 3}, "upgrade"), ({"version": 1}, "not a training")])
def test_a_checkpoint_that_cannot_be_read_is_kept(finetune, tmp_path, content, cause):
    el.save(RunFolder(tmp_path / "out").checkpoint, content)
    assert cause in run(*finetune(tmp_path / "out", "--resume")).stderr
    assert el.load(RunFolder(tmp_path / "out").checkpoint) == content


def released_run(tmp_path, name, records):
    """The arguments that go on from step 2 of a run on these records, which commit 78639ad saved."""
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "out" / "checkpoint").mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "fixtures" / f"{name}.safetensors", RunFolder(tmp_path / "out").checkpoint)
    return (
        "finetune",
        tiny_folder(),
        "--data",
        tmp_path / "chats.jsonl",
        "--out",
        tmp_path / "out",
        "--resume",
        "--steps",
        3,
    )


RELEASED_RECORDS = [
    {"text": "Low tide.", "id": 7},
    {"prompt": "Tide in ", "completion": "the bay"},
    {"prompt": [ASK, REPLY, ASK], "completion": [REPLY]},
    {"messages": [{"role": "system", "content": "Aye <3"}, *[ASK | {"content": "1 < 2?"}, REPLY] * 12]},
]
RELEASED_WEIGHTED = [{"messages": [ASK, REPLY | {"weight": 0}, ASK, REPLY]}]


def test_a_released_run_on_every_kind_of_record_resumes(tmp_path):
    succeed(*released_run(tmp_path, "training-version-1-chats", RELEASED_RECORDS))
    assert [entry["step"] for entry in log(tmp_path / "out")] == [3]


def test_a_released_run_that_learnt_other_labels_says_so_and_is_kept(tmp_path):
    arguments = released_run(tmp_path, "training-version-1-weighted", RELEASED_WEIGHTED)
    assert "other tokens or labels" in refusal(*arguments) and saved_step(tmp_path / "out") == 2


def test_a_run_resumes_although_its_template_shows_the_time(tmp_path):
    folder = write_checkpoint(tmp_path / "model", template="{{ strftime_now('%S.%f') }}" + TEMPLATE)
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [ASK, REPLY]}))
    arguments = "finetune", folder, "--data", tmp_path / "chats.jsonl", "--out", tmp_path / "out"
    succeed(*arguments, "--steps", 1)
    succeed(*arguments, "--steps", 2, "--resume")
    succeed(*arguments, "--steps", 3, "--resume")
    assert saved_step(tmp_path / "out") == 3
