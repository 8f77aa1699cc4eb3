"""Two emulated GPUs, in place of the driver and cuBLAS. NVRTC is the real one, and all of einloom's own code runs."""

import ctypes.util
import inspect
import platform
import shutil
import sys
import zlib
from contextlib import suppress
from functools import cache

import pytest
from filelock import FileLock

from einloom._backends.disk_cache import cache_folder
from tests.support.slow import TRIES_ALL


@cache
def has_driver():
    return ctypes.util.find_library("cuda") is not None


def _is_for_every_gpu(text):
    """NVRTC is most of the time. So one kernel in eight is, and those that pick their instructions by the GPU."""
    is_drawn = zlib.crc32(text.encode()) % 8 == 0
    return is_drawn or "__CUDA_ARCH__ >" in text or TRIES_ALL


def install(folder, patch):
    """`patch` is a `pytest.MonkeyPatch`. Returns the driver, whose `calls` and `heaps` tests can look at."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs g++ on x86-64 Linux")
    if has_driver():
        pytest.skip("the emulator would take a real GPU's place; run `make test-gpu`")
    from cuda.bindings import driver as real_driver
    from nvmath.bindings import cublas

    from einloom._backends import registry
    from einloom._backends.cuda.runtime import driver as calls
    from einloom._backends.cuda.runtime import stream
    from tests.support.cuda_emulator.blas import Blas
    from tests.support.cuda_emulator.driver import ARCHITECTURES, Driver, Refusal
    from tests.support.cuda_emulator.kernels import Compiler

    compiler, images, kernels = Compiler(folder), {}, {}

    def cubin(text, architecture):
        """Notes which source the real machine code came from. Some are seen to compile for the other GPU too."""
        # Ranks want the same kernels at the same time. One compiles each, and the others find it in the cache.
        with FileLock(cache_folder() / f"emulator-{zlib.crc32(text.encode()) % 64}.lock"):
            if text not in kernels:
                kernels[text] = compiler.kernel(text, calls.COMPILER_OPTIONS)
            for each in ARCHITECTURES if _is_for_every_gpu(text) else ():
                calls.cubin(text, each)
            image = calls.cubin(text, architecture)
        images[image] = architecture, kernels[text]
        return image

    def with_status(method):
        def function(*arguments):
            try:
                result = method(*arguments)
            except Refusal as refusal:
                return refusal.args[0], None
            return (real_driver.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return function

    driver = Driver(images.__getitem__)
    patch.setattr(stream, "cubin", cubin)
    for name in (name for name in vars(Driver) if name.startswith("cu")):
        patch.setattr(
            real_driver, name, _checked(driver, name, getattr(real_driver, name), with_status(getattr(driver, name)))
        )
    blas = Blas(driver)
    for name in (name for name in vars(Blas) if not name.startswith("_")):
        patch.setattr(cublas, name, _checked(driver, name, getattr(cublas, name), getattr(blas, name)))
    for number in range(len(ARCHITECTURES)):
        patch.setitem(registry.opened, f"cuda:{number}", registry._open(f"cuda:{number}"))
    return driver


def _checked(driver, name, real, stand_in):
    """The real binding converts its arguments, or raises TypeError, before it finds that there is no driver."""
    accepted = set()

    def function(*arguments):
        driver.calls[name] += 1
        if (types := tuple(map(type, arguments))) not in accepted:
            inspect.signature(real).bind(*arguments)
            with suppress(RuntimeError):
                real(*arguments)
            accepted.add(types)
        return stand_in(*arguments)

    return function
