import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einloom as el
from einloom import nn
from tests.support.compiled import assert_same_bits
from tests.support.models import tiny_folder, tiny_model

RNG = np.random.default_rng(0)
TABLE, WEIGHT = RNG.standard_normal((50, 200), np.float32), RNG.standard_normal((200, 200), np.float32) / 14
IDS = RNG.integers(0, 50, (3, 301))


def loss(table, weight):
    x = nn.layer_norm(el.take(table, IDS, 0) @ weight, None, None)
    x = el.scan(lambda x, _: (el.tanh(x @ weight), None), nn.attention(x, x, x, causal=True), length=2)[0]
    return nn.cross_entropy(x @ table.T, IDS) + (x * el.random.normal(el.random.key(0), x.shape)).mean()


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    results = []
    for threads in (1, 2, 5):
        monkeypatch.setenv("EINLOOM_THREADS", str(threads))
        results.append(el.jit(el.value_and_grad(loss, (0, 1)))(TABLE, WEIGHT))
    for other in results[1:]:
        el.tree.map(assert_same_bits, other, results[0])


def test_python_threads_can_share_a_function_and_a_weight():
    f, weight = el.jit(lambda x, w: el.tanh(x @ w).cumsum(0)), el.tensor(WEIGHT)
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(lambda n: f(TABLE + n % 5, weight), range(200)))
    for n, result in enumerate(results):
        assert_same_bits(result, f(TABLE + n % 5, WEIGHT))


def test_python_threads_can_share_a_model_from_its_first_call():
    def answer(model, number):
        messages = [{"role": "user", "content": "weft " * number}]
        tokens = model.generate(messages, max_tokens=20, temperature=number % 2, seed=number, ignore_eos=True).tokens
        return tokens, model.logits([tokens]).numpy().tobytes()

    shared = el.models.load(tiny_folder())
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(lambda number: answer(shared, number), range(48)))
    assert results == [answer(tiny_model(), number) for number in range(48)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_compute(monkeypatch):
    monkeypatch.setenv("EINLOOM_THREADS", "2")
    f = el.jit(el.matmul)
    wanted = f(WEIGHT, WEIGHT).numpy()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            os._exit(int(not np.array_equal(f(WEIGHT, WEIGHT), wanted)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("setting", ["0", "two", "-1", "99999"])
def test_a_bad_thread_count_is_refused(monkeypatch, setting):
    monkeypatch.setenv("EINLOOM_THREADS", setting)
    with pytest.raises(el.Error, match="EINLOOM_THREADS"):
        el.jit(el.exp)(np.ones(2))
