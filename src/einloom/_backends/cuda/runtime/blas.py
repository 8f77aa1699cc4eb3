"""Calls to cuBLAS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvmath.bindings import cublas

from einloom._backends.accelerator import allows_tf32
from einloom._backends.cuda.kernels.launches import Gemm
from einloom._errors import DeviceError
from einloom._storage.allocation import address_of
from einloom._storage.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

WORKSPACE_BYTES = 32 << 20  # its own, since cuBLAS may not allocate while a graph is being captured

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}  # cudaDataType
_ONE_AND_ZERO = {dtype: np.array([1, 0], dtype) for dtype in (FLOAT32, FLOAT64)}


class Blas:
    def __init__(self, stream: int, workspace: int) -> None:
        self._handle = _call("create")
        _call("set_stream", self._handle, stream)
        _call("set_workspace", self._handle, workspace, WORKSPACE_BYTES)  # last, since setting a stream resets it

    def multiply(self, gemm: Gemm, addresses: Sequence[int]) -> None:
        """`addresses` are of the first elements of a, b and c, or of their arrays of pointers."""
        listed = gemm.c.offsets is not None
        strided = not listed and gemm.entries > 1
        a, b, c = (
            [address, _DATA_TYPES[operand.dtype], operand.leading, *([operand.stride] if strided else [])]
            for operand, address in zip((gemm.a, gemm.b, gemm.c), addresses)
        )
        compute = cublas.ComputeType.COMPUTE_64F if gemm.c.dtype == FLOAT64 else cublas.ComputeType.COMPUTE_32F
        if gemm.a.dtype == FLOAT32 and not listed and allows_tf32():
            compute = cublas.ComputeType.COMPUTE_32F_FAST_TF32
        one = address_of(_ONE_AND_ZERO[gemm.c.dtype])
        zero = one + gemm.c.dtype.itemsize
        _call(
            "gemm_batched_ex" if listed else "gemm_strided_batched_ex" if strided else "gemm_ex",
            self._handle,
            *(cublas.Operation.T if operand.transposed else cublas.Operation.N for operand in (gemm.a, gemm.b)),
            *(gemm.m, gemm.n, gemm.k, one, *a, *b, zero, *c),
            *([gemm.entries] if listed or strided else []),
            compute,
            cublas.GemmAlgo.DEFAULT,
        )


def cublas_version() -> str:
    major_minor_and_patch = range(3)  # libraryPropertyType
    return ".".join(str(_call("get_property", part)) for part in major_minor_and_patch)


def _call(name: str, *arguments: Any) -> Any:
    try:
        return getattr(cublas, name)(*arguments)
    except cublas.cuBLASError as error:
        raise DeviceError(f"cuBLAS failed in {name}: {error}") from error
    except RuntimeError as error:
        raise DeviceError(f'cuBLAS does not load: pip install "einloom[cuda]" ({error})') from error
