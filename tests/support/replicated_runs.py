"""Runs of fine-tuning that the ranks of a job take together, and that a test takes alone to compare."""

import hashlib
import sys
from pathlib import Path

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.device import CPU
from tests.support.encoder_training import LABELLED, write_bert
from tests.support.encoder_training import PAIRS as TEXT_PAIRS
from tests.support.models import tiny_folder
from tests.support.ranks import succeed
from tests.support.training import assert_trained_alike

# In batches of five, the last of an epoch has one example, and so leaves replicas without any.
RECORDS = [{"prompt": f"{n} squared is", "completion": f" {n * n}" + "!" * 3 * n} for n in range(11)]
PAIRS = [{"prompt": f"Tide {n}?", "chosen": " Low.", "rejected": " High" + "!" * n} for n in range(5)]
PROMPTS = [{"prompt": f"The tide at {n} is", "hour": n} for n in range(3)]


def letters(completion, record):
    return sum(character.isascii() and character.isalpha() for character in completion)


_SFT = {"steps": 4, "batch_size": 5, "eval_data": RECORDS[:6], "save_every": 3}
RUNS = {
    "lora": (RECORDS, _SFT | {"lr": 0.01, "lora_dropout": 0.3, "keep_best": True}),
    "full": (RECORDS, _SFT | {"lr": 1e-3, "full": True, "weight_decay": 0.1}),
    "dpo": (PAIRS, {"method": "dpo", "steps": 3, "batch_size": 4, "lr": 3e-3}),
    "grpo": (PROMPTS, {"method": "grpo", "reward": letters, "group": 4, "max_tokens": 6, "batch_size": 2, "steps": 3}),
}
_ENCODING = {"steps": 3, "batch_size": 4, "lr": 3e-3, "lora_dropout": 0.1}
ENCODER_RUNS = {
    "classifier": (LABELLED, _ENCODING | {"eval_data": LABELLED}),
    "embeddings": (TEXT_PAIRS, _ENCODING | {"eval_data": TEXT_PAIRS}),
}


def take(name, model, out, **changes):
    data, options = (RUNS | ENCODER_RUNS)[name]
    return el.finetune(model, data, out, **options | changes)


def require_same_bits_in_all_ranks(tuned):
    digest = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in tuned.params.values())).digest()
    digests = el.parallel.all_gather(np.frombuffer(digest, np.uint8)).numpy().tobytes()
    assert digests == digest * el.parallel.size()


def require_faults_to_reach_all_ranks(model, shards, names):
    rank = el.parallel.rank()
    with pytest.raises(el.ShardingError, match=f"while rank {shards} trains with the data"):
        el.finetune(model, RECORDS[rank // shards :], shards=shards)
    if "grpo" in names:
        with pytest.raises(el.Error, match="the reward raised ZeroDivisionError"):
            take("grpo", model, None, shards=shards, reward=lambda *_: 1 / (rank != shards))


def check_against_one_process(folder, ranks, shards, names):
    model = tiny_folder()
    (folder / "bert").mkdir()
    write_bert(folder / "bert")
    # This goes first, on as many threads as a rank has, so that the ranks do not each compile its kernels.
    with CPU.using_threads(max(CPU.threads // ranks, 1)):
        for name in names:
            take(name, folder / "bert" if name in ENCODER_RUNS else model, folder / "alone" / name)
    done = succeed(*[[sys.executable, "-m", __name__, model, folder, str(shards), *names]] * ranks, timeout=600)
    assert done.stdout.count(RECORDS[0]["prompt"]) == 1 and done.stderr.count("Wrote the") == len(names)
    for name in names:
        assert_trained_alike(folder / name, folder / "alone" / name)


if __name__ == "__main__":
    model, out, shards, *names = sys.argv[1:]
    for name in names:
        source = Path(out, "bert") if name in ENCODER_RUNS else model
        require_same_bits_in_all_ranks(take(name, source, Path(out, name), shards=int(shards)))
    require_faults_to_reach_all_ranks(model, int(shards), names)
    el.finetune(model, RECORDS[:1], preview=True)
