"""Ctrl-C during a compiled call. Each of these calls would run for minutes at the least."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import einloom as el

SCRIPT = """
import os, signal, threading
import numpy as np
import einloom as el

f = el.jit({}, dynamic=dict(n=10**13))
short, long = (el.ones((), "float32").expand(n=n) for n in (3, {}))
wanted = f(short).numpy()
for _ in range(2):
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    try:
        f(long)
    except KeyboardInterrupt:
        print("stopped", np.array_equal(f(short), wanted))
"""
CALLS = {
    "one kernel": ("lambda x: el.tanh(x.expand(m=x.size) * x.rename(n='m')).sum('m')", 10**7),
    "a long loop": (
        "lambda x: el.scan(lambda y, _: (el.scan(lambda z, _: (el.cos(z), None), y, x)[0], None), x.sum(), x)[0]",
        10**6,
    ),
    "an endless loop": (
        "lambda x: el.while_loop(lambda y: (y != 2) & (x.size > 3), lambda y: y * el.cos(x).max(), x.max())",
        10**5,
    ),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("call", CALLS)
def test_a_long_call_stops_and_the_function_still_works(call, threads, monkeypatch):
    monkeypatch.setenv("EINLOOM_THREADS", str(threads))
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(*CALLS[call])], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"stopped", b"True"] * 2, done.stderr


def test_it_is_not_lost_in_a_custom_operation():
    same = el.custom_op("test.same", version=1, impl=lambda x: x, result=lambda x: x)
    f = el.jit(lambda x, steps: el.scan(lambda y, _: (same(el.tanh(y @ x)), None), x, length=steps)[0], 1)
    x = np.eye(300, dtype=np.float32)
    f(x, 1)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
            f(x, 10**9)
    np.testing.assert_allclose(f(x, 1), np.tanh(x), rtol=1e-6)


def test_a_handler_runs_inside_an_endless_loop_and_may_call_it():
    def handler(*_):
        raise TimeoutError(countdown(3).item())

    countdown = el.jit(lambda n: el.while_loop(lambda s: s[0] != 0, lambda s: (s[0] - 1, s[1] + 2), (n, 0))[1])
    assert countdown(1).item() == 2
    previous = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(TimeoutError, match="6"):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            countdown(-1)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_handler_that_does_not_raise_lets_the_call_finish():
    seen = []
    nudge = el.custom_op(
        "test.nudge", version=1, impl=lambda x: signal.raise_signal(signal.SIGINT) or x, result=lambda x: x
    )
    previous = signal.signal(signal.SIGINT, lambda *_: seen.append(1))
    try:
        assert el.jit(lambda x: nudge(x) + 1)(np.float32(1)).item() == 2 and seen
    finally:
        signal.signal(signal.SIGINT, previous)
