"""DPO and GRPO against TRL's own trainers: some steps on the same batches, from the same weights."""

import copy

import datasets
import numpy as np
import peft
import pytest
import torch
import trl
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import einloom as el
from einloom._training.decoders import grpo
from tests.support.adapters import write_lora
from tests.support.chats import ASK, REPLY
from tests.support.checkpoints import TEMPLATE
from tests.support.models import tiny_folder
from tests.support.tokenizers import BOS, EOS
from tests.support.training import logged

STEPS, LR = 3, 3e-4
OURS = {"steps": STEPS, "lr": LR, "schedule": "constant", "warmup": 0}
THEIRS = {"max_steps": STEPS, "learning_rate": LR, "lr_scheduler_type": "constant", "logging_steps": 1}
QUIET = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none", "save_strategy": "no"}


@pytest.fixture(params=[False, True], ids=["LoRA", "full"])
def start(request, tmp_path):
    """Our options, and their model and tokenizer."""
    folder = tiny_folder()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), chat_template=TEMPLATE)
    tokenizer.bos_token, tokenizer.eos_token = tokenizer.convert_ids_to_tokens([BOS, EOS])
    if request.param:
        return {"full": True}, {"model": model, "processing_class": tokenizer}
    adapter = write_lora(tmp_path / "adapter", task_type="CAUSAL_LM")
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return {"adapter": adapter}, {"model": model, "processing_class": tokenizer}


def require_the_same_run(trainer, out, names):
    """AdamW's mean is a weighted sum of every step's gradient."""
    trainer.train()
    history = trainer.state.log_history[:STEPS]
    for ours, theirs in {"loss": "loss", "grad_norm": "grad_norm", **names}.items():
        assert_allclose(logged(out, ours), [entry[theirs] for entry in history], rtol=1e-3, atol=1e-5, err_msg=ours)
    means = el.load(out / "checkpoint" / "state.safetensors")["optimizer"]["mean"]
    trained = {name: weight for name, weight in trainer.model.named_parameters() if weight in trainer.optimizer.state}
    assert len(trained) == len(means)
    for name, weight in trained.items():
        wanted = trainer.optimizer.state[weight]["exp_avg"].numpy()
        assert_allclose(means[name.replace(".default", "")], wanted, atol=1e-3 * abs(wanted).max(), err_msg=name)


def test_dpo(start, tmp_path):
    pairs = [
        {"prompt": [ASK | {"content": "Tide" + "?" * n}], "chosen": [REPLY], "rejected": [REPLY | {"content": text}]}
        for n, text in enumerate(["High.", "Lower than ever.", "No"])
    ]
    el.finetune(tiny_folder(), pairs, tmp_path / "out", method="dpo", batch_size=3, **OURS, **start[0])
    config = trl.DPOConfig(tmp_path / "theirs", per_device_train_batch_size=3, **THEIRS, **QUIET)
    reference = {"ref_model": copy.deepcopy(start[1]["model"])} if "full" in start[0] else {}
    trainer = trl.DPOTrainer(args=config, train_dataset=datasets.Dataset.from_list(pairs), **start[1], **reference)
    require_the_same_run(trainer, tmp_path / "out", {"margin": "rewards/margins"})


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (0.5, 1.5)])
def test_grpo(start, tmp_path, monkeypatch, beta, temperature):
    steps = []

    def recording(*arguments, roll_out=grpo.roll_out):
        steps.append(roll_out(*arguments))
        return steps[-1]

    def replaying(*_):
        rollouts = steps.pop(0)
        prompts = [x.example.ids[: -len(x.logprobs)].tolist() for x in rollouts]
        answers = [x.example.ids[-len(x.logprobs) :].tolist() for x in rollouts]
        return {"prompt_ids": prompts, "completion_ids": answers, "logprobs": None, "text": [x.text for x in rollouts]}

    def worth(text):
        return float(np.sin(sum(map(ord, text))))

    monkeypatch.setattr(grpo, "roll_out", recording)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    prompts = [{"prompt": "Tide?"}, {"prompt": "Is the tide low in the bay?"}]
    options = {"beta": beta, "temperature": temperature}
    ours = {"group": 4, "max_tokens": 60, "batch_size": 2, "reward": lambda text, _: worth(text)}
    el.finetune(tiny_folder(), prompts, tmp_path / "out", method="grpo", **ours, **options, **OURS, **start[0])
    assert len({len(rollout.logprobs) for rollouts in steps for rollout in rollouts}) > 1  # some end with a stop token

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 60}
    trainer = trl.GRPOTrainer(
        args=trl.GRPOConfig(tmp_path / "theirs", **sizes, **options, **THEIRS, **QUIET),
        train_dataset=datasets.Dataset.from_list(prompts),
        reward_funcs=lambda text, **_: list(map(worth, text)),
        rollout_func=replaying,
        **start[1],
    )
    require_the_same_run(trainer, tmp_path / "out", {"reward": "reward"} | ({"kl": "kl"} if beta else {}))
