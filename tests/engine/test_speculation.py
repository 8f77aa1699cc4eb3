"""Drafts save steps where they are right, cost few rows where they are not, and change no answer."""

from random import Random

import pytest

import einloom as el
from einloom._engine.lookup import PastLookup
from tests.support.checkpoints import CONFIG, random_ids, random_weights, reciting_weights, write_checkpoint
from tests.support.engines import assert_same_answer, record_steps
from tests.support.models import tiny_folder
from tests.support.tokenizers import sentence_piece

ASK = {"max_tokens": 120, "ignore_eos": True, "logprobs": 1}
CHAIN = list(range(10, 90))


@pytest.fixture
def steps_of(monkeypatch):
    """Gives the answer and the model's own steps, having checked the answer against one without drafts."""
    steps = record_steps(monkeypatch)

    def run(source, speculate, prompt, model=None, **options):
        wanted = el.models.load(source, speculate=False).generate(prompt, **ASK | options)
        model = model or el.models.load(source, speculate=speculate)
        steps.clear()
        assert_same_answer(model.generate(prompt, **ASK | options), wanted)
        return wanted, [step for step in steps if step.runner is model._generator.engine._runner]

    return run


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.5, "seed": 0}])
def test_a_repeated_text_takes_few_steps(tmp_path, steps_of, sampling):
    write_checkpoint(tmp_path, reciting_weights([*CHAIN, CHAIN[0]]))
    out, steps = steps_of(tmp_path, True, CHAIN + CHAIN[:3], **sampling)
    assert len(out.tokens) == 120 and len(steps) < 30


@pytest.mark.parametrize("ending", [{"max_tokens": 31}, {"stop": "PQ"}, {"ignore_eos": False}])
def test_an_answer_ends_in_the_middle_of_a_draft(tmp_path, steps_of, ending):
    write_checkpoint(tmp_path, reciting_weights(CHAIN), eos_token_id=60)
    out, steps = steps_of(tmp_path, True, CHAIN + CHAIN[:15], **ending)
    assert 20 < len(out.tokens) < 40 and len(steps) < 6


def test_drafts_that_keep_failing_stop(steps_of):
    out, steps = steps_of(tiny_folder(), True, random_ids(20) * 8, temperature=1.0, seed=0)
    assert sum(step.rows for step in steps) < 1.03 * len(out.tokens)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_k": 30, "seed": 4}])
def test_a_draft_model_that_agrees_is_always_accepted_also_after_a_cached_prefix(steps_of, sampling):
    model = el.models.load(tiny_folder(), speculate=tiny_folder())
    for prompt in (random_ids(70), [*random_ids(70), 5]):
        out, steps = steps_of(tiny_folder(), None, prompt, model, **sampling)
        assert sum(step.rows for step in steps) == len(out.tokens) and len(steps) < 30


def test_a_large_batch_runs_no_draft_model_s_guesses(monkeypatch):
    model, steps = el.models.load(tiny_folder(), speculate=tiny_folder()), record_steps(monkeypatch)
    model.generate([[token] for token in range(3, 43)], 12, 1.0, ignore_eos=True)
    assert [step.rows for step in steps] == [40] * 12


def test_a_draft_model_that_disagrees_rests(tmp_path, steps_of):
    out, steps = steps_of(tiny_folder(), write_checkpoint(tmp_path, random_weights(seed=1)), [5], max_tokens=300)
    assert len(out.tokens) < sum(step.rows for step in steps) < 1.1 * len(out.tokens)


@pytest.mark.parametrize("changes", [{"vocab_size": 260}, {"vocab_size": 400}, {"max_position_embeddings": 40}])
def test_a_draft_model_may_have_another_padding_or_a_shorter_context(tmp_path, steps_of, changes):
    draft = write_checkpoint(tmp_path, random_weights(CONFIG | changes), **changes)
    out, steps = steps_of(tiny_folder(), draft, [270, 271, *random_ids(20)], temperature=3.0, seed=0)
    assert sum(step.rows for step in steps) >= len(out.tokens)


def test_a_draft_model_that_is_not_finite_changes_nothing(tmp_path, steps_of):
    weights = random_weights()
    weights["model.norm.weight"][0] = float("nan")
    out, steps = steps_of(tiny_folder(), write_checkpoint(tmp_path, weights), [5], temperature=1.0, seed=0)
    assert len(steps) == len(out.tokens)


def test_a_draft_model_with_other_tokens_is_refused(tmp_path):
    with pytest.raises(el.CheckpointError, match=r"cannot draft.*token ids differ"):
        el.models.load(tiny_folder(), speculate=write_checkpoint(tmp_path, tokenizer=sentence_piece))


def test_a_lookup_follows_the_longest_match_and_wraps_around_a_short_period():
    assert PastLookup([1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3, 4]).draft(2, 0.01) == [50, 51]
    assert PastLookup([7, 8] * 9).draft(5, 0.01) == [7, 8, 7, 8, 7]
    assert PastLookup([1, 2, 3]).draft(5, 0.0) == []


def test_a_lookup_backs_off_and_recovers():
    random, tokens = Random(0), []
    lookup = PastLookup(tokens)

    def drafted_while(new):
        return [(tokens.append(token), len(lookup.draft(8, 0.6)))[1] for token in new]

    # Each phrase is followed by something new, so every long match fails just where it is trusted most.
    misleading = [token for _ in range(30) for token in (*range(10), 100 + random.randrange(10**6))]
    counts = drafted_while(misleading)
    assert counts[20] > 0 and not any(counts[-2::-11][:10])
    assert drafted_while(list(range(200, 300)) * 2)[-1] == 8
