import gc
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import einloom as el
from tests.support import cuda_emulator

collect_ignore_glob = [] if find_spec("nvmath") else ["test_cuda*.py"]  # as on a Mac


@pytest.fixture(scope="package")
def emulator(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        driver = cuda_emulator.install(tmp_path_factory.mktemp("emulator"), patch)
        yield driver
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def precompiled_mlx_header(tmp_path_factory):
    """On the CPU, MLX runs g++ for each kernel, which spends most of its time on one header.

    g++ looks for that header beside the kernel's source first, and takes a precompiled one if the options agree.
    """
    if sys.platform != "linux" or not (find_spec("mlx") and shutil.which("g++")):
        return
    headers, name = Path(find_spec("mlx.core").origin).parent / "include", "mlx/backend/cpu/compiled_preamble.h"
    folder = tmp_path_factory.mktemp("mlx")
    (folder / name).parent.mkdir(parents=True)
    options = "-std=c++17", "-O3", "-fPIC", "-w", "-I", headers
    subprocess.run(["g++", *options, headers / name, "-o", folder / f"{name}.gch"], check=True)
    os.environ["MLX_CPU_CACHE_DIR"] = str(folder)


def _opened(name, request):
    """No test may leave a buffer alive. With --hardware, CUDA is the real one."""
    hardware = request.config.getoption("--hardware")
    if name == "cuda:0" and not hardware:
        request.getfixturevalue("emulator")
    if name == "mlx" and hardware and not pytest.importorskip("mlx.core").metal.is_available():
        pytest.skip("this is no Apple GPU")
    try:
        before = el.memory_stats(name)
    except el.DeviceError as error:
        if not hardware:
            raise
        pytest.skip(str(error))
    yield name
    if el.memory_stats(name) != before:
        gc.collect()
    assert el.memory_stats(name) == before


@pytest.fixture(params=["cuda:0", "mlx"])
def device(request):
    yield from _opened(request.param, request)


@pytest.fixture
def cuda(request):
    """Like `device`, for what only CUDA promises."""
    yield from _opened("cuda:0", request)
