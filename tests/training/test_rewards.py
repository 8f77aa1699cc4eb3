"""GRPO: what is sampled, what a reward may do, and what is learnt."""

import math
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._training.decoders import rollouts
from einloom._training.decoders.grpo import advantages_of
from einloom._training.run_folder import RunFolder
from tests.support.chats import ASK
from tests.support.commands import refusal, succeed
from tests.support.models import tiny_folder, tiny_model
from tests.support.training import contents, log, logged

PROMPTS = [{"prompt": [ASK | {"content": f"What is the tide in the bay at {n}?"}], "Hour": n} for n in range(3)]
GRPO = {"method": "grpo", "group": 4, "max_tokens": 6, "batch_size": 2}


def letters(completion, record):
    return sum(map(str.isalpha, completion.encode("ascii", "ignore").decode()))


@pytest.mark.parametrize(
    "options", [{"lr": 0.02}, {"lr": 3e-3, "full": True, "beta": 0.01, "temperature": 1.3}], ids=["LoRA", "full"]
)
def test_the_reward_rises_and_the_sampler_follows_the_weights(tmp_path, options):
    el.finetune(tiny_model(), PROMPTS, tmp_path, reward=letters, steps=30, eval_data=PROMPTS, **GRPO, **options)
    rewards = logged(tmp_path, "reward")
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 1 and log(tmp_path)[-1]["eval_reward"] > np.mean(rewards[:5])
    assert 0 < max(logged(tmp_path, "mismatch")) < 1e-3
    if "beta" in options:
        assert logged(tmp_path, "kl")[0] == pytest.approx(0, abs=1e-7) and logged(tmp_path, "kl")[-1] > 1e-3


def test_each_sample_has_its_own_key_and_its_record_and_shares_its_prompt(monkeypatch):
    seen, reused, answers = [], [], set()

    def noting(request, rollout=rollouts._rollout):
        reused.append(request.reused)
        answers.add(tuple(request.tokens))
        return rollout(request)

    monkeypatch.setattr(rollouts, "_rollout", noting)
    el.finetune(
        tiny_model(),
        PROMPTS[:1] * 2,
        reward=lambda *given: seen.append(given) or 0,
        steps=2,
        **GRPO | {"max_tokens": 12},
    )
    assert len(answers) == len(seen) == 16 and all(record == PROMPTS[0] for _, record in seen)
    whole_pages = (len(tiny_model().encode_prompt(PROMPTS[0]["prompt"])) - 1) // 16 * 16
    assert whole_pages and sorted(reused) == [0] * 2 + [whole_pages] * 14


def test_equal_rewards_change_nothing():
    tuned = el.finetune(tiny_model(), PROMPTS, reward=lambda *_: 0.1, steps=2, lr=0.1, **GRPO | {"group": 3})
    assert not any(weight.numpy().any() for name, weight in tuned.params.items() if "lora_B" in name)


def test_advantages():
    rewards = [1, 2, 6, 0.1, 0.1, 0.1, 1e308, -1e308, 0]
    spread = np.std([1, 2, 6], ddof=1) + 1e-4
    assert_allclose(advantages_of(rewards, 3), [-2 / spread, -1 / spread, 3 / spread, 0, 0, 0, 1, -1, 0], atol=0)


@pytest.mark.parametrize("result", [ZeroDivisionError("no judge"), math.nan, -math.inf, None, "3", [1], 10**400, 1j])
def test_a_reward_that_fails_stops_the_run_with_its_record(tmp_path, result):
    calls = iter(range(100))

    def reward(completion, record):
        if next(calls) < 13:
            return np.float32(letters(completion, record))
        if isinstance(result, Exception):
            raise result
        return result

    options = GRPO | {"steps": 5, "save_every": 2, "batch_size": 1}
    with pytest.raises(el.Error, match=r"data\[0\]: the reward .* 'Hour': 0") as failure:
        el.finetune(tiny_model(), PROMPTS[:1], tmp_path / "out", reward=reward, **options)
    assert RunFolder(tmp_path / "out").saved().step == 2
    if isinstance(result, Exception):
        assert failure.value.__cause__ is result and "no judge" in str(failure.value)
        el.finetune(tiny_model(), PROMPTS[:1], tmp_path / "out", reward=letters, resume=True)
        el.finetune(tiny_model(), PROMPTS[:1], tmp_path / "unbroken", reward=letters, **options)
        assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_the_command_takes_its_reward_from_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "prompts.csv").write_text("Prompt,Worth\nTide,3\n")
    (tmp_path / "judging.py").write_text("worth = lambda record: int(record['Worth'])")
    (tmp_path / "judge.py").write_text("import judging\ndef worth(completion, record): return judging.worth(record)")
    (tmp_path / "broken.py").write_text("def worth(")
    command = "finetune", tiny_folder(), "--data", tmp_path / "prompts.csv", "--out", tmp_path / "out"
    causes = {"judge.py": "FILE.py:FUNCTION", "judge.py:value": "no function value", "gone.py:f": "does not exist"}
    for reward, cause in (causes | {"broken.py:worth": "SyntaxError"}).items():
        assert cause in refusal(*command, "--method", "grpo", "--reward", tmp_path / reward)
    assert "needs --reward" in refusal(*command, "--method", "grpo")
    assert "is for --method grpo" in refusal(*command, "--reward", tmp_path / "judge.py:worth")
    succeed(*command, "--method", "grpo", "--max-tokens", 2, "--reward", tmp_path / "judge.py:worth")
    assert logged(tmp_path / "out", "reward") == [3]
