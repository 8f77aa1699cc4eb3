import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Every run compiles its own kernels, and leaves the user's cache alone."""
    os.environ["EINLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run tests/devices on this machine's GPU")
