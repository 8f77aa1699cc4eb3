"""What a bug report says of a GPU and of NVIDIA's libraries."""

from __future__ import annotations

from einloom._backends.cuda.runtime import nccl
from einloom._backends.cuda.runtime.blas import cublas_version
from einloom._backends.cuda.runtime.driver import call, compute_capability, gpu_names, nvrtc_version


def particulars(number: int) -> dict[str, str]:
    gpu, names = call("cuDeviceGet", number), gpu_names()
    major, minor = compute_capability(number)
    return {
        "GPU": f"{names[number]} (one of {len(names)})" if len(names) > 1 else names[number],
        "compute capability": f"{major}.{minor}",
        "GPU memory": f"{call('cuDeviceTotalMem', gpu) / 2**30:.1f} GiB",
    }


def versions() -> dict[str, str]:
    major, rest = divmod(call("cuDriverGetVersion"), 1000)
    found = {"driver": f"for CUDA {major}.{rest // 10}", "NVRTC": nvrtc_version(), "cuBLAS": cublas_version()}
    return found | {"NCCL": nccl.version() or "absent"}
