"""Memory stays flat. Each test has a process of its own, and compares its resident size after a warm-up."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's /proc")

SCRIPT = """
import gc, mmap
import numpy as np
import einloom as el
from tests.support.models import tiny_model

def resident():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

{}
for number in range({warm_up}):
    work(number)
before = resident()
for number in range({warm_up}, {warm_up} + {count}):
    work(number)
print(resident() - before)
"""
CALLS = """
f, w = el.jit(lambda x, w: el.tanh(el.contract(x, w, "k")), dynamic=dict(m=2000)), el.ones((64, 64), names=("k", "n"))
def work(number):
    f(el.ones((1 + number * 7 % 2000, 64), names=("m", "k")), w).numpy()
"""
ANSWERS = """
def work(number):
    tiny_model().generate([dict(role="user", content="x" * (number % 90))], max_tokens=10, ignore_eos=True)
"""
FUNCTIONS = """
def work(number):
    el.jit(lambda x: el.tanh(x * number).sum(0))(np.ones((40, 3000), np.float32))
"""


# llvmlite keeps 1.4 kB for each kernel that it compiles, which can hold a whole page of the heap.
@pytest.mark.parametrize(
    ("work", "warm_up", "count", "megabytes"),
    [(CALLS, 2000, 10_000, 2), (ANSWERS, 200, 1000, 2), (FUNCTIONS, 500, 500, 4)],
    ids=["calls", "answers", "functions"],
)
def test_memory_stays_flat(work, warm_up, count, megabytes):
    script = SCRIPT.format(work, warm_up=warm_up, count=count)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < megabytes << 20
