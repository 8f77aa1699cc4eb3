"""A child that is forked while other threads are at work. Each case has a process of its own, since it may hang."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.models import tiny_folder

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

PRELUDE = """
import itertools, multiprocessing, os, signal, sys, threading, time
import einloom as el

def beside(work):
    threading.Thread(target=work, daemon=True).start()

def again_and_again(work):
    beside(lambda: [work(n) is None for n in itertools.count(2)])

def in_child(work):
    def limited():
        signal.alarm(100)
        work()
    child = multiprocessing.get_context("fork").Process(target=limited)
    child.start()
    child.join()
    assert child.exitcode == 0, child.exitcode

def compiles(n=50):
    assert el.jit(lambda x: el.maximum(x, 2).sum())(el.ones((n, 7))).item() == 14 * n

parent, inside, leave = os.getpid(), threading.Event(), threading.Event()

def stay_inside():
    if os.getpid() == parent:
        inside.set()
        leave.wait()
"""


def run(script, tmp_path, *arguments):
    source = PRELUDE + textwrap.dedent(script) + "\nos._exit(0)"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, *map(str, arguments)]
    threads = dict.fromkeys(["EINLOOM_THREADS", "OPENBLAS_NUM_THREADS"], "2")
    settings = os.environ | threads | {"EINLOOM_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, env=settings, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


def test_while_threads_compile(tmp_path):
    script = """
    for activation in (el.exp, el.tanh):
        again_and_again(lambda n, f=activation: el.jit(lambda x: f(x * n).sum())(el.ones((n, n + 1))))
    for n in range(8):
        time.sleep(0.1)
        in_child(lambda: (compiles(50 + n), in_child(lambda: compiles(90 + n))))
    compiles()
    """
    run(script, tmp_path)


def test_while_a_thread_is_inside_llvm(tmp_path):
    script = """
    import llvmlite.binding as llvm

    def linger():
        if not inside.is_set():
            inside.set()
            time.sleep(0.5)

    compiles(3)
    llvm.ffi.register_lock_callback(linger, lambda: None)
    beside(llvm.get_process_triple)
    inside.wait()
    in_child(compiles)
    """
    run(script, tmp_path)


def test_while_a_thread_traces_the_same_function(tmp_path):
    script = """
    f = el.jit(lambda x: stay_inside() or x + 1)
    beside(lambda: f(1))
    inside.wait()
    in_child(lambda: sys.exit(f(1).item() != 2))
    """
    run(script, tmp_path)


def test_from_inside_a_trace(tmp_path):
    script = """
    children = []
    result = el.jit(lambda x: children.append(os.fork()) or x + 1)(1).item()
    assert result == 2 and (children == [0] or os.waitpid(children[0], 0)[1] == 0)
    """
    run(script, tmp_path)


@pytest.mark.parametrize("module", ["einloom._tensor.tensor", "llvmlite.binding.ffi", "einloom._compiler.pipeline"])
def test_while_a_thread_loads_a_part_of_einloom(tmp_path, module):
    script = """
    def linger(event, arguments):
        if event == "import" and arguments[0] == sys.argv[1] and not inside.is_set():
            inside.set()
            time.sleep(0.5)

    sys.addaudithook(linger)
    beside(compiles)
    assert inside.wait(100)
    in_child(compiles)
    """
    run(script, tmp_path, module)


def test_an_import_of_the_users_own_does_not_hold_a_fork_up(tmp_path):
    (tmp_path / "long_job.py").write_text("import __main__, einloom as el\nel.jit(__main__.stay_inside)()")
    script = """
    el._forking._LONGEST_IMPORT_SECONDS = 1e9
    beside(lambda: __import__("long_job"))
    inside.wait()
    in_child(compiles)
    """
    run(script, tmp_path)


@pytest.mark.parametrize("multiply", ["el.matmul", "el.jit(el.matmul)"])
def test_while_threads_multiply(tmp_path, multiply):
    script = f"""
    x, multiply = el.ones((500, 500)), {multiply}
    for _ in range(2):
        again_and_again(lambda n: multiply(x, x))
    for _ in range(8):
        time.sleep(0.05)
        in_child(lambda: sys.exit(int((multiply(x, x) != 500).any())))
    """
    run(script, tmp_path)


def test_while_the_main_thread_runs_the_same_bound_executable(tmp_path):
    script = """
    pause = el.custom_op("pause", 1, lambda x: stay_inside() or x, lambda x: x)
    bound = el.compile(el.trace(lambda x: pause(x) + 1, 1.0)).bind(el.tensor(1.0))
    passed = []

    def fork():
        try:
            inside.wait()
            in_child(lambda: bound.run() or sys.exit(bound.outputs[0].item() != 2))
            passed.append(True)
        finally:
            leave.set()

    beside(fork)
    bound.run()
    assert passed
    """
    run(script, tmp_path)


def test_while_a_thread_rounds_a_models_weights(tmp_path):
    script = """
    model = el.models.load(sys.argv[1], precision="bfloat16")
    wanted = model.generate([5], 4).tokens
    wide = model.with_params({name: weight.astype("float32") for name, weight in model.params.items()})
    jit = wide._jit
    wide._jit = lambda function: stay_inside() or jit(function)
    beside(lambda: wide.generate([5], 4))
    assert inside.wait(100)
    in_child(lambda: sys.exit(wide.generate([5], 4).tokens != wanted))
    """
    run(script, tmp_path, tiny_folder())


@pytest.mark.slow
def test_a_pool_of_workers_while_a_thread_loads_models_and_generates(tmp_path):
    script = """
    def answer(_):
        signal.alarm(200 * (os.getpid() != parent))
        return el.models.load(sys.argv[1]).generate([{"role": "user", "content": "Tide?"}], 5, 1.0, seed=0).tokens

    again_and_again(answer)
    time.sleep(0.1)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        answers = pool.map_async(answer, range(4), chunksize=1).get(200)
    assert answers == [answer(0)] * 4
    """
    run(script, tmp_path, tiny_folder())
