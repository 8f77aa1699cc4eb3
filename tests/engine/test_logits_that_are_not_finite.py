import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._engine.chat import Conversation
from einloom._engine.options import Options
from einloom._engine.sampling import filtered_scores
from tests.support.checkpoints import VOCAB, random_weights, reciting_weights, write_checkpoint

SAMPLING = [{}, {"temperature": 1.0}, {"temperature": 0.5, "top_k": 5, "top_p": 0.9}]


def with_logits(folder, logits, **options):
    """A model that gives these logits, times about 8, whatever it reads."""
    weights = reciting_weights()
    weights["model.embed_tokens.weight"][:] = np.eye(1, 64)
    weights["model.norm.weight"][:] = 1
    weights["lm_head.weight"][:, 0] = logits
    return el.models.load(write_checkpoint(folder, weights), **options)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (0, np.nan, f"1 of {VOCAB} are NaN"),
        (VOCAB - 1, np.nan, f"1 of {VOCAB} are NaN"),
        (slice(None), np.nan, f"{VOCAB} of {VOCAB} are NaN"),
        (200, np.inf, rf"1 of {VOCAB} are \+inf"),
        (slice(None), -np.inf, f"all {VOCAB} are -inf"),
    ],
)
def test_the_error_says_what_the_logits_are(tmp_path, shards, place, value, cause):
    logits = np.linspace(0, 1, VOCAB)
    logits[place] = value
    model = with_logits(tmp_path, logits, shards=shards)
    for sampling in SAMPLING:
        with pytest.raises(el.Error, match=f"logits are not finite: {cause}"):
            model.generate([5, 6], 3, **sampling)


@pytest.mark.parametrize("sampling", SAMPLING)
def test_a_fault_that_comes_while_decoding_one_row_of_a_batch(tmp_path, sampling):
    weights = reciting_weights([10, 11, 12, 13], [20, 21, 20])
    weights["model.embed_tokens.weight"][13] = np.nan
    model = el.models.load(write_checkpoint(tmp_path, weights))
    assert [answer.tokens for answer in model.generate([[20], [10]], 3, seed=0, **sampling)][1] == [11, 12, 13]
    with pytest.raises(el.Error, match=r"^prompt 1: .*not finite"):
        model.generate([[20], [10]], 4, seed=0, **sampling)
    with pytest.raises(el.Error, match="not finite"):
        list(model.stream([10], 4, seed=0, **sampling))


def test_a_chat_raises(tmp_path):
    conversation = Conversation(with_logits(tmp_path, np.nan)._generator, Options())
    with pytest.raises(el.Error, match="not finite"):
        list(conversation.ask("Tide?")[1])


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bfloat16"}, {"quantize": "q8_0"}, {"quantize": "q4_0"}], ids=str
)
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_no_kernel_swallows_a_nan(tmp_path, options):
    for number, name in enumerate(name for name in random_weights() if ".layers.0." not in name):
        weights = random_weights()
        weights[name][(5,) * weights[name].ndim] = np.nan
        model = el.models.load(write_checkpoint(tmp_path / str(number), weights), **options)
        for prompt in ([5], [5] * 300):
            with pytest.raises(el.Error, match="not finite"):
                model.generate(prompt, 1)
                pytest.fail(name)


@pytest.mark.parametrize("mask", [-np.inf, -1e30])
def test_a_masked_token_is_ruled_out_and_the_filters_still_apply(tmp_path, mask):
    logits = np.linspace(0, 0.25, VOCAB)
    logits[[0, VOCAB - 1]], logits[[7, 9]] = mask, (0.5, 0.51)
    model = with_logits(tmp_path, logits)
    assert model.generate([5], 3).tokens == [9, 9, 9]
    assert set(model.generate([5], 40, temperature=1.0, top_k=2, seed=0, ignore_eos=True).tokens) == {7, 9}


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -1e9])
@pytest.mark.parametrize(("top_k", "top_p"), [(3, None), (None, 0.6), (1000, 0.99)])
def test_a_masked_token_is_as_good_as_absent(mask, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 0.3, 50).astype(np.float32)
    settings = [None if value is None else el.tensor(np.float32(value)) for value in (0.7, top_k, top_p)]

    def weights(logits):
        return np.exp(filtered_scores(el.tensor(logits, ("vocab",), "float32"), *settings).numpy())

    assert_allclose(weights(np.append(logits, mask)), np.append(weights(logits), 0), rtol=1e-6)


def test_ties_go_to_the_first_token(tmp_path):
    logits = np.zeros(VOCAB)
    logits[[40, 200]] = 1
    assert with_logits(tmp_path, logits, shards=2).generate([5], 1).tokens == [40]
