import os
import signal

import numpy as np
import pytest

from einloom.families import _registered


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Every run compiles its own kernels, and leaves the user's cache alone."""
    os.environ["EINLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def same_draws_in_any_order(request):
    """Tests share their module's RNG, and which of them a worker has run before is left to chance."""
    if (rng := request.function.__globals__.get("RNG")) is not None:
        rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture(autouse=True)
def only_the_built_in_families(monkeypatch):
    monkeypatch.setattr(_registered, "_registered", {})


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run tests/backends/accelerators on this machine's GPU")
