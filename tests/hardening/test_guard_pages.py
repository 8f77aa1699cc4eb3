"""Generated programs and the kernels' own tests, where a read or write past any buffer ends the process."""

import signal
import subprocess
import sys
from random import Random

import numpy as np
import pytest

from einloom._storage.block_table import FORMATS
from tests.backends.cpu.kernels.test_attention import *  # noqa: F403
from tests.backends.cpu.kernels.test_attention_scores import *  # noqa: F403
from tests.backends.cpu.kernels.test_paged import *  # noqa: F403
from tests.backends.cpu.kernels.test_products import *  # noqa: F403
from tests.backends.cpu.kernels.test_recurrences import *  # noqa: F403
from tests.compiler.test_random_programs import KINDS, check_program
from tests.support.cpus import compile_for
from tests.support.guards import guard_every_buffer
from tests.support.random_kernels import (
    check_attention,
    check_blocks,
    check_convolution,
    check_product,
    check_transposing,
)
from tests.support.random_programs import RandomProgram


@pytest.fixture(autouse=True, params=["native, after", "native, before", "znver4, after", "haswell, after"])
def guards(request, monkeypatch):
    cpu, side = request.param.split(", ")
    compile_for(cpu, monkeypatch)
    guard_every_buffer(monkeypatch, at_end=side == "after")
    return side


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_a_generated_program(kind, seed):
    check_program(RandomProgram(Random(f"guarded {kind} {seed}"), 8, **KINDS[kind]))


@pytest.mark.parametrize(
    ("check", "seeds"), [(check_product, 24), (check_attention, 10), (check_convolution, 6), (check_transposing, 6)]
)
def test_seeded_sizes(check, seeds):
    for seed in range(seeds):
        check(np.random.default_rng(seed))


@pytest.mark.parametrize("format_", FORMATS)
def test_seeded_sizes_of_a_block_format(format_):
    rng = np.random.default_rng(FORMATS[format_].ggml_type)
    for _ in range(3):
        check_blocks(rng, format_)


def test_a_kernel_that_writes_one_element_too_far_is_caught(guards):
    script = f"""
import numpy as np, pytest
import einloom as el
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends import disk_cache
from tests.support.guards import guard_every_buffer

guard_every_buffer(pytest.MonkeyPatch(), at_end={guards == "after"})
print(el.jit(el.exp)(np.zeros(5, np.float32)).numpy().sum(), flush=True)
disk_cache.write, store = lambda *_: None, Pointer.store_bits
Pointer.store_bits = lambda self, *rest: store(self.at({1 if guards == "after" else -1}), *rest)
el.jit(el.tanh)(np.zeros(1237, np.float32))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "5.0\n" and -done.returncode in (signal.SIGSEGV, signal.SIGBUS), done.stderr
