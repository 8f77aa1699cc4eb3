import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from tests.support.checkpoints import CONTEXT, VOCAB, random_ids, random_weights, write_checkpoint
from tests.support.models import tiny_model

IDS = np.array([random_ids(9, seed) for seed in range(2)])
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model():
    return tiny_model()


def test_params_are_the_stored_tensors_with_named_axes_also_after_use(model):
    model.generate([5], max_tokens=2)
    stored = random_weights()
    assert model.params.keys() == stored.keys()
    for name, weight in model.params.items():
        assert (weight.dtype, weight.shape) == (stored[name].dtype, stored[name].shape)
        assert weight.numpy().tobytes() == stored[name].tobytes()
    assert model.params[UP].names == ("mlp", "embed")
    assert model.params["model.layers.0.self_attn.o_proj.weight"].names == ("embed", "q_dim")
    model.params.clear()
    assert UP in model.params


def test_apply_gives_the_logits_eagerly_and_compiled(model):
    for apply in (model.apply, el.jit(model.apply)):
        assert_allclose(apply(model.params, IDS).numpy(), model.logits(IDS).numpy(), atol=1e-4)


def test_loss_takes_a_dynamic_length(model):
    loss = el.jit(model.loss, dynamic={"seq": 16})
    for length in (2, 9):
        ids = el.tensor(IDS[:, :length], names=("batch", "seq"))
        assert loss(model.params, ids).item() == pytest.approx(model.loss(model.params, ids).item(), rel=1e-5)


def test_float64_params_give_float64_logits(model):
    logits = model.apply({name: weight.astype("float64") for name, weight in model.params.items()}, IDS)
    assert logits.dtype == np.float64
    assert_allclose(logits.numpy(), model.logits(IDS).numpy(), atol=1e-4)


def test_ids_come_in_many_forms(model):
    named = el.tensor(IDS.T.astype(np.int32), names=("seq", "batch"))
    for ids in (IDS.tolist(), IDS.astype(np.uint16), el.tensor(IDS.astype(np.int32)), named):
        assert_array_equal(model.logits(ids).numpy(), model.logits(IDS).numpy())


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([1, 2], el.ShapeError, r"must be \[batch, seq\]"),
        ([[1, 2], [3]], el.ShapeError, "differ in length"),
        ([[]], el.ShapeError, "empty"),
        ([[1.0]], TypeError, "must be integers"),
        ([[VOCAB]], IndexError, f"token id {VOCAB} is out of range"),
        ([[-1]], IndexError, "token id -1 is out of range"),
        ([[2**32 + 5]], IndexError, "out of range"),
        ([[5] * (CONTEXT + 1)], el.DataError, "context length"),
    ],
)
def test_bad_ids_are_named(model, ids, error, message):
    with pytest.raises(error, match=message) as raised:
        model.logits(ids)
    assert isinstance(raised.value, el.Error)


@pytest.mark.parametrize("token", [-1, VOCAB])
def test_an_id_out_of_range_is_caught_in_compiled_code(model, token):
    ids = IDS.copy()
    ids[1, 3] = token
    with pytest.raises(IndexError):
        el.jit(model.apply)(model.params, ids).numpy()


def test_bad_labels_are_named(model):
    with pytest.raises(el.ShapeError, match="does the shifting itself"):
        model.loss(model.params, IDS, IDS[:, 1:])
    with pytest.raises(IndexError, match="token id -1 is out of range"):
        model.loss(model.params, IDS, np.full_like(IDS, -1))
    with pytest.raises(el.ShapeError, match="at least 2 tokens"):
        model.loss(model.params, IDS[:, :1])


def test_with_params_makes_another_model_without_tracing_again(model, tmp_path):
    before = model.generate([5], max_tokens=8)
    weights = random_weights(seed=1)
    expected = el.models.load(write_checkpoint(tmp_path, weights)).generate([5], max_tokens=8)
    traces = el.stats().traces
    assert model.with_params(weights).generate([5], max_tokens=8) == expected != before
    assert model.generate([5], max_tokens=8) == before and el.stats().traces == traces


def test_named_params_may_come_in_any_axis_order(model):
    turned = model.with_params(model.params | {UP: model.params[UP].transpose("embed", "mlp")})
    assert turned.params[UP].numpy().tobytes() == model.params[UP].numpy().tobytes()


def test_bad_params_are_named(model):
    params = model.params
    for bad, message in [
        ({UP: params[UP]}, "lacks 'model.embed_tokens.weight'"),
        (params | {"typo": params[UP]}, "has 'typo'"),
        (params | {UP: np.zeros((64, 96), np.float32)}, r"is \[64, 96\], but the model needs \[mlp=96, embed=64\]"),
        (params | {UP: params[UP].rename(mlp="other")}, r"is \[other=96, embed=64\]"),
        (params | {UP: np.zeros((96, 64), np.int32)}, "is int32"),
        ([], "must be a dict"),
    ]:
        with pytest.raises(el.Error, match=message):
            model.with_params(bad)


def test_save_works_over_the_source_and_after_it_is_gone(tmp_path):
    model = el.models.load(write_checkpoint(tmp_path / "source"))
    chat = [{"role": "user", "content": "hi"}]
    model.with_params(random_weights(seed=1)).save(tmp_path / "source")
    assert el.models.load(tmp_path / "source").generate(chat, 8) != tiny_model().generate(chat, 8)
    shutil.rmtree(tmp_path / "source")
    model.save(tmp_path / "copy")
    assert el.models.load(tmp_path / "copy").generate(chat, 8) == tiny_model().generate(chat, 8)


def test_an_error_in_a_family_quotes_the_line_of_that_family(model):
    params = model._params | {"model.norm.weight": el.ones(3, names=("embed",))}
    with pytest.raises(el.ShapeError, match=r"at llama\.py:\d+$"):
        model._architecture.logits(params, el.ones((1, 2), "int32", names=("batch", "seq")))


def test_options_go_by_position_or_by_name(model):
    by_name = model.generate(prompt=[5], seed=3, top_k=20, temperature=1.0, max_tokens=6, stop="\0", ignore_eos=True)
    assert len(by_name.tokens) == 6
    assert model.generate([5], 6, 1.0, 20, None, 3, ["\0"], True) == by_name
    assert "".join(model.stream([5], 6, 1.0, 20, seed=3, ignore_eos=True)) == by_name.text


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_an_unknown_option_names_itself_and_the_method(model, method):
    with pytest.raises(TypeError, match=rf"{method}\(\) got an unexpected keyword argument 'max_new_tokens'"):
        getattr(model, method)([5], max_new_tokens=2)
