"""More threads than cores. What goes wrong there is spinning, so these count processor time, not the clock's."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to choose the cores")

SCRIPT = """
import os, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
import einloom as el

f = el.jit(lambda x, w: el.scan(lambda x, _: (el.tanh(x @ w), None), x, length=200)[0])
x, w = el.ones((4, 512)), el.eye(512)
f(x, w)
print(flush=True)
input()
start = time.process_time()
for _ in range(100):
    f(x, w)
print(time.process_time() - start)
"""


def processor_seconds(processes, threads, cores):
    """The most that one of the processes takes for 20,000 short steps, each of which waits for the last."""
    command, settings = [sys.executable, "-c", SCRIPT.format(cores=cores)], {"EINLOOM_THREADS": str(threads)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = [subprocess.Popen(command, env=os.environ | settings, **pipes) for _ in range(processes)]
    for process in started:
        process.stdout.readline()
    for process in started:
        print(file=process.stdin, flush=True)
    return max(float(process.communicate()[0]) for process in started)


@pytest.mark.parametrize(("processes", "threads", "cores"), [(2, 2, 2), (1, 16, 2), (2, 4, 1)])
def test_waiting_threads_do_not_burn_the_cores(processes, threads, cores):
    assert processor_seconds(processes, threads, cores) < 5 * processor_seconds(1, 1, cores)
