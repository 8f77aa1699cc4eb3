import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._distributed.process_group import OneProcess
from einloom._engine.options import Options
from einloom._engine.runner import Prediction
from einloom._engine.sampling import Sampler, filtered_scores
from tests.support.checkpoints import VOCAB, random_ids
from tests.support.models import tiny_model

LOGITS = np.random.default_rng(0).normal(0, 3, VOCAB).astype(np.float32)
RELEASED_DRAWS = [135, 235, 31, 201, 224, 221, 224, 199, 238, 2, 167, 127]


def probabilities_by_sorting(logits, temperature, top_k=None, top_p=None):
    order = np.argsort(-logits)[:top_k]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    if top_p is not None:
        weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    probabilities = np.zeros(len(logits))
    probabilities[order] = weights / weights.sum()
    return probabilities


@pytest.mark.parametrize("temperature", [0.7, 3.0])
@pytest.mark.parametrize("top_k", [None, 1, 40, 10_000])
@pytest.mark.parametrize("top_p", [None, 1e-9, 0.5, 0.95])
def test_filters_keep_what_sorting_keeps(temperature, top_k, top_p):
    settings = (None if value is None else el.tensor(np.float32(value)) for value in (temperature, top_k, top_p))
    weights = np.exp(filtered_scores(el.tensor(LOGITS, names=("vocab",)), *settings).numpy().astype(np.float64))
    assert_allclose(weights / weights.sum(), probabilities_by_sorting(LOGITS, temperature, top_k, top_p), rtol=1e-4)


@pytest.mark.parametrize("min_p", [0.01, 0.3, 1.0])
def test_min_p_keeps_tokens_by_their_share_of_the_likeliest_after_the_other_filters(min_p):
    wanted = probabilities_by_sorting(LOGITS, 2.0, None, 0.8)
    settings = [el.tensor(np.float32(value)) for value in (2.0, 1000, 0.8, np.log(min_p))]
    kept = np.isfinite(filtered_scores(el.tensor(LOGITS, names=("vocab",)), *settings).numpy())
    assert kept.tolist() == (wanted >= min_p * wanted.max()).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"presence_penalty": -3.0},
        {"frequency_penalty": 0.8, "logit_bias": {9: 9}},
        {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": -0.2, "logit_bias": {"9": 8, 7: 9.5}},
    ],
    ids=str,
)
def test_penalties_and_bias_move_the_choice_but_not_the_logprobs(options):
    model, prompt, given = tiny_model(), random_ids(60), Options(**options)
    out = model.generate(prompt, 40, ignore_eos=True, logprobs=0, **options)
    assert out.tokens != model.generate(prompt, 40, ignore_eos=True).tokens
    for number, logits in enumerate(model.logits([prompt + out.tokens]).numpy()[0, 59:-1].copy()):
        assert out.logprobs[number] == pytest.approx(el.nn.log_softmax(logits).numpy()[out.tokens[number]], abs=1e-4)
        for token, amount in (given.logit_bias or {}).items():
            logits[token] += amount
        for token in {*prompt, *out.tokens[:number]}:
            logits[token] *= given.repetition_penalty ** -np.sign(logits[token])
        counts = np.bincount(out.tokens[:number], minlength=VOCAB)
        logits -= given.frequency_penalty * counts + given.presence_penalty * (counts > 0)
        assert out.tokens[number] == logits.argmax()


def test_a_bias_can_rule_tokens_out_but_not_all_and_none_beyond_the_vocabulary():
    but_two = dict.fromkeys(set(range(VOCAB)) - {7, 9}, -np.inf)
    assert set(tiny_model().generate([5], 40, 9.0, seed=0, logit_bias=but_two).tokens) == {7, 9}
    with pytest.raises(el.Error, match="rule out every token"):
        tiny_model().generate([5], logit_bias=but_two | {7: -np.inf, 9: -1e300})
    with pytest.raises(IndexError, match=f"token id {VOCAB} is out of range"):
        tiny_model().stream([5], logit_bias={VOCAB: 1})


@pytest.mark.filterwarnings("error")
def test_numpy_s_numbers_count_as_python_s():
    given = {"logprobs": np.uint32(3), "max_tokens": np.uint8(4), "logit_bias": {np.int16(5): np.float16(9)}}
    out, wanted = tiny_model().generate([5], **given), tiny_model().generate([5], 4, logprobs=3, logit_bias={5: 9})
    assert out == wanted and out.top_logprobs == wanted.top_logprobs


def test_a_stop_string_that_cuts_a_complete_match_gives_length():
    out = tiny_model().generate("hi", 9, regex="a\ufffd", stop="\ufffd")
    assert (out.text, out.finish_reason) == ("a", "length")


def test_seeds_keep_their_released_draws():
    assert tiny_model().generate([5, 6], 12, 1.5, 40, 0.95, 7, ignore_eos=True).tokens == RELEASED_DRAWS


def test_top_k_tells_neighbouring_floats_apart_and_keeps_ties():
    logits = np.float32([-30, 20, np.nextafter(np.float32(20), np.float32(0)), 20])
    one = el.tensor(np.float32(1))
    scores = filtered_scores(el.tensor(logits, names=("vocab",)), one, one, None)
    assert np.isfinite(scores.numpy()).tolist() == [False, True, False, True]


def test_draws_follow_the_distribution():
    draws = 2000
    prediction = Prediction(el.tensor(np.stack([-LOGITS, LOGITS]), names=("batch", "vocab")), [0, 0])
    sampler = Sampler(Options(temperature=1.5, top_k=12, top_p=0.9, seed=0), [], OneProcess(1))
    counts = np.bincount([sampler.pick(prediction, row=1) for _ in range(draws)], minlength=VOCAB)
    expected = draws * probabilities_by_sorting(LOGITS, 1.5, 12, 0.9)
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected))


def test_a_seed_repeats_and_its_absence_does_not():
    def sample(seed):
        return tuple(tiny_model().generate([5], 20, temperature=2.0, seed=seed, ignore_eos=True).tokens)

    assert sample(1) == sample(np.int64(1))
    assert len({sample(1), sample(2), sample(1 + 2**32), sample(None), sample(None)}) == 5


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}])
def test_the_limits_of_sampling_are_greedy(options):
    model = tiny_model()
    assert model.generate([5], 10, **{"temperature": 1e300} | options) == model.generate([5], 10)


def test_new_settings_compile_nothing():
    tiny_model().generate([5], 2, temperature=1.0, top_k=5, top_p=0.5)
    before = el.stats().traces
    tiny_model().generate([[5], [6, 7]], 2, temperature=0.3, top_k=9, top_p=0.8)
    assert el.stats().traces == before


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [-1, 2.5, None, True]),
        ("temperature", [-0.1, float("nan"), float("inf"), "1"]),
        ("top_k", [0, 1.5]),
        ("top_p", [0, 1.1, float("nan")]),
        ("seed", [-1, 2**63, 0.5]),
        ("stop", ["", [""], [3], 3]),
        ("min_p", [-0.1, 1.1, float("nan")]),
        ("repetition_penalty", [0, -1, float("inf"), None]),
        ("presence_penalty", [float("nan"), "1"]),
        ("frequency_penalty", [float("inf"), None]),
        ("logit_bias", [[5], {"five": 1}, {5: float("nan")}, {5: float("inf")}, {5: "1"}, {1.5: 1}]),
        ("logprobs", [-1, 0.5, True]),
    ],
)
def test_a_bad_argument_is_named_at_the_call(name, values):
    for value in values:
        for method in (tiny_model().generate, tiny_model().stream):
            with pytest.raises(el.Error, match=f"^{name} must be"):
                method("a", **{name: value})


def test_rows_that_are_drawn_together_get_the_tokens_of_the_reference_interpreter():
    temperatures = [0.5, 1.0, 1.0, 4.0]
    options = [Options(temperature=temperature, seed=seed) for seed, temperature in enumerate(temperatures)]
    samplers = [Sampler(own, [], OneProcess(1)) for own in options]
    keys = [el.random.key(seed) for seed in range(4)]
    for logits in np.random.default_rng(1).normal(0, 1, (6, 5, VOCAB)).astype(np.float32):
        prediction = Prediction(el.tensor(logits), logits.argmax(1).tolist())
        Sampler.draw_ahead(prediction, dict(zip((0, 1, 2, 4), samplers)))
        # The last is asked for another row than the one that was drawn for it.
        for row, sampler in enumerate(samplers):
            now, keys[row] = el.random.split(keys[row])
            scores = (logits[row] - logits[row].max()) / np.float32(temperatures[row])
            assert sampler.pick(prediction, row) == el.random.categorical(now, scores).item()
