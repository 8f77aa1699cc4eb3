"""Calls to the CUDA driver and to NVRTC, with their failures as DeviceError."""

from __future__ import annotations

import hashlib
from typing import Any

from cuda.bindings import driver, nvrtc

from einloom._backends import disk_cache
from einloom._counters import counters
from einloom._errors import AllocationError, DeviceError

# By default NVRTC fuses a product into whichever sums read it, so that a value can differ from itself: the largest of
# `x * 0.3`, taken from it, leaves a rounding error that overflows `exp`. Kernels say `fused` where they want it.
# NVRTC 13.0, which PyTorch pins, takes a generic lambda in a kernel for host code unless the device is the default.
COMPILER_OPTIONS = "--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--disable-warnings"


class DeviceMemoryError(DeviceError, AllocationError):
    """A GPU has too little free memory."""


def call(name: str, *arguments: Any) -> Any:
    """The function's result, if it has one besides its status."""
    try:
        status, *results = getattr(driver, name)(*arguments)
    except RuntimeError as error:
        raise DeviceError(f"CUDA needs an NVIDIA GPU, and a driver for CUDA 13 or later installed ({error})") from error
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceMemoryError(f"the GPU is out of memory in {name}; use smaller extents, or more shards")
    if status != driver.CUresult.CUDA_SUCCESS:
        hint = "; check that nvidia-smi shows a GPU, and CUDA 13 or later" if name == "cuInit" else ""
        raise DeviceError(f"{name} failed with {status.name}{hint}")
    return results[0] if results else None


def gpu_names() -> list[str]:
    call("cuInit", 0)
    names = [call("cuDeviceGetName", 128, call("cuDeviceGet", n)) for n in range(call("cuDeviceGetCount"))]
    return [name.partition(b"\0")[0].decode().strip() for name in names]


def compute_capability(number: int) -> tuple[int, int]:
    gpu, attribute = call("cuDeviceGet", number), driver.CUdevice_attribute
    major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu)
    minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu)
    return major, minor


def cubin(text: str, architecture: int) -> bytes:
    """Machine code for compute capability `architecture`, such as 90. Compiling needs no GPU."""
    options = [f"--gpu-architecture=sm_{architecture}", *COMPILER_OPTIONS]
    key = hashlib.sha256(f"{nvrtc_version()} {options}\n{text}".encode()).hexdigest()
    if (image := disk_cache.read(key)) is None:
        image = _compile(text, options)
        counters.kernels_compiled += 1
        disk_cache.write(key, image)
    return image


def nvrtc_version() -> str:
    return ".".join(map(str, _nvrtc("nvrtcVersion")))


def supported_architectures() -> list[int]:
    return list(_nvrtc("nvrtcGetSupportedArchs")[0])


def _compile(text: str, options: list[str]) -> bytes:
    (program,) = _nvrtc("nvrtcCreateProgram", text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"NVRTC cannot compile a kernel with {' '.join(options)}:\n{log}")
        return _fetch(program, "nvrtcGetCUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, getter: str) -> bytes:
    content = bytearray(*_nvrtc(f"{getter}Size", program))
    _nvrtc(getter, program, content)
    return bytes(content)


def _nvrtc(name: str, *arguments: Any) -> list[Any]:
    try:
        status, *results = getattr(nvrtc, name)(*arguments)
    except RuntimeError as error:
        raise DeviceError(f'NVRTC does not load: pip install "einloom[cuda]" ({error})') from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"{name} failed with {status.name}")
    return list(results)
