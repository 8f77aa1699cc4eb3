import gc
import os
import signal
from pathlib import Path

# The workers fill the cores, so idle threads and ranks must not spin on them. Libraries read these as they load.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
# Whether the command mentions compiling depends on the clock and on which tests have filled the cache.
os.environ["EINLOOM_SHOW_COMPILING"] = "0"

import numpy as np
import pytest

from einloom.families import _registered
from tests.support.patching import monkeypatch as monkeypatch

SLOW_SUITES = "backends/accelerators", "hardening", "parity", "test_manual.py"


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """A run's workers share a new cache, or the one that EINLOOM_TEST_CACHE names, and leave the user's alone."""
    own = tmp_path_factory.getbasetemp()
    of_the_run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["EINLOOM_CACHE"] = os.environ.get("EINLOOM_TEST_CACHE") or str(of_the_run / "cache")


@pytest.fixture(autouse=True)
def same_draws_in_any_order(request):
    """Tests share their module's RNG, and which of them a worker has run before is left to chance."""
    if (rng := request.function.__globals__.get("RNG")) is not None:
        rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture(autouse=True)
def only_the_built_in_families(monkeypatch):
    monkeypatch.setattr(_registered, "_registered", {})


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left to `make test-all`")
    # A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries and the tests themselves stay to the end, so the garbage collector need not visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(Path(__file__).parent / suite) for suite in SLOW_SUITES):
        item.add_marker("slow")


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run tests/backends/accelerators on this machine's GPU")
