import ml_dtypes
import numpy as np
import pytest

import einloom as el
from einloom import optim

STEPS = 7
SHAPES = {"w": (5, 19), "b": (19,), "scale": ()}


def draw(seed, dtype=np.float32, size=1.0):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(size * rng.standard_normal(shape), dtype) for name, shape in SHAPES.items()}


def gradients(dtype):
    """Their norms lie on both sides of the clipping limit."""
    return [draw(step + 1, dtype, size=0.01 if step % 2 else 3.0) for step in range(STEPS)]


def descend(optimizer, params, all_grads, compiled):
    step = el.jit(optimizer.step, donate_argnums=(0, 2)) if compiled else optimizer.step
    params = el.tree.map(el.tensor, params)
    state = optimizer.init(params)
    for grads in all_grads:
        params, state = step(params, grads, state)
    return params, state


def assert_close(params, expected, tolerance):
    for name, value in expected.items():
        assert params[name].dtype == value.dtype
        np.testing.assert_allclose(params[name], value, rtol=tolerance, atol=tolerance, err_msg=name)


def test_the_schedule_ends_at_zero_and_stays_there():
    schedule = optim.warmup_cosine(peak=2.0, warmup=4, steps=12)
    assert [schedule(step).item() for step in (0, 1, 4, 8, 12, 20)] == pytest.approx([0, 0.5, 2, 1, 0, 0])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_updates_too_small_for_a_16_bit_parameter_add_up(dtype, compiled):
    ones = np.ones(3, dtype)
    params, state = descend(optim.adamw(2**-13, weight_decay=0), ones, [ones] * 64, compiled)
    assert params.dtype == dtype and params.astype("float32").numpy().tolist() == [1 - 2**-7] * 3
    assert state["mean"].dtype == state["variance"].dtype == np.float32


def test_a_saved_state_continues_the_run(tmp_path):
    optimizer, all_grads = optim.adamw(0.1), gradients(np.float16)
    el.save(tmp_path / "run", descend(optimizer, draw(0, np.float16), all_grads[:-1], compiled=False))
    params, state = el.load(tmp_path / "run")
    unbroken, _ = descend(optimizer, draw(0, np.float16), all_grads, compiled=False)
    assert_close(optimizer.step(params, all_grads[-1], state)[0], el.tree.map(np.asarray, unbroken), 0)


def test_names_align_and_the_rate_may_be_traced():
    w = el.tensor(np.arange(6.0).reshape(2, 3), names=("out", "in"))
    step = el.jit(lambda lr, w: optim.sgd(lr).step([w], [w.transpose("in", "out")], optim.sgd(lr).init([w]))[0][0])
    assert step(0.25, w).names == ("out", "in")
    np.testing.assert_array_equal(step(0.25, w), 0.75 * w.numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.sgd(-1), "lr must be"),
        (lambda: optim.sgd("fast"), "lr must be"),
        (lambda: optim.adamw(float("nan")), "lr must be"),
        (lambda: optim.adamw(betas=(0.9, 1)), "betas .* below 1"),
        (lambda: optim.adamw(betas=0.9), "a pair"),
        (lambda: optim.adamw(clip_norm=0), "pass None"),
        (lambda: optim.warmup_cosine(1, warmup=5, steps=5), "warmup < steps"),
        (lambda: optim.sgd(1).init({"count": el.arange(3)}), "update floats"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(el.Error, match=message):
        call()


def test_gradients_and_state_must_fit_the_parameters():
    optimizer, params = optim.adamw(), draw(0)
    state = optimizer.init(params)
    with pytest.raises(el.ShapeError, match=r"grads has \(19,\) where params has \(5, 19\)"):
        optimizer.step(params, params | {"w": params["b"]}, state)
    with pytest.raises(el.Error, match="grads must have the structure"):
        optimizer.step(params, {"w": params["w"]}, state)
    with pytest.raises(el.Error, match="this optimiser's init"):
        optimizer.step(params, params, optim.sgd(1).init(params))
    with pytest.raises(el.Error, match="other dtypes"):
        optimizer.step(draw(0, np.float16), params, state)
