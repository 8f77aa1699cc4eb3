"""MLX from threads other than the main one, and at exit."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einloom as el
from einloom._backends import registry
from tests.support.checkpoints import random_ids
from tests.support.models import tiny_folder, tiny_model

mx = pytest.importorskip("mlx.core")


def test_a_function_dropped_in_one_thread_does_not_answer_for_the_next_in_another():
    x = el.ones(4, device="mlx")
    with ThreadPoolExecutor(1) as worker:
        for count in [1, 2, 3, 4] * 4:
            total = el.jit(lambda x, count=count: x[:count].sum())
            assert worker.submit(total, x).result().item() == count
            del total
            gc.collect(0)


def test_many_threads_at_once_get_their_own_results_and_errors_and_leave_no_buffer():
    gc.collect()
    before, pick = el.memory_stats("mlx"), el.jit(lambda table, i: table[i], device="mlx")

    def work(number):
        table = el.tensor(np.arange(5) + number, dtype="bfloat16", device="mlx")
        with pytest.raises(IndexError, match=str(5 + number)):
            pick(table, el.tensor(5 + number))
        return pick(table, el.tensor(2)).item()

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(work, range(40))
        assert work(40) == 42 and list(results) == list(range(2, 42))
    gc.collect()
    assert el.memory_stats("mlx") == before


def test_threads_take_turns_at_one_model():
    model, prompts = el.models.load(tiny_folder(), device="mlx"), [random_ids(5, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda ids: model.generate(ids, 4), prompts)) == tiny_model().generate(prompts, 4)


_ENDINGS = """
import atexit, threading, time
import einloom as el

def use(where=None):
    assert double(el.ones(2, device="mlx")).numpy().tolist() == [2, 2]
    if where:
        print(where)

def busy():
    while True:
        use()

def napping():
    use()
    while True:
        time.sleep(0.001)

def outliving():
    threading.main_thread().join()
    use("after main")

atexit.register(use, "at exit")
double = el.jit(lambda x: x + x)
first = threading.Thread(target=use, args=["first"])  # so that it is not the main thread that imports MLX
first.start()
first.join()
for target in (busy, napping, outliving):
    threading.Thread(target=target, daemon=target is not outliving).start()
use("main")
time.sleep(0.1)
"""


def test_the_process_ends_in_order_whatever_its_threads_are_doing():
    done = subprocess.run([sys.executable, "-c", _ENDINGS], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["first", "main", "after main", "at exit"]


@pytest.mark.parametrize("version", ["0.32.0", "0.32.4.dev20261001+abc", "0.9.9"])
def test_a_version_that_is_unsafe_in_threads_is_refused(monkeypatch, version):
    monkeypatch.setattr(registry, "opened", {})
    monkeypatch.setattr(mx, "__version__", version)
    with pytest.raises(el.DeviceError, match=r"upgrade it to 0\.32\.5"):
        el.ones(1, device="mlx")
