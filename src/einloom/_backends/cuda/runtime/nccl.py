"""Calls to NCCL, with their failures as DeviceError.

They go through ctypes, since the C interface is stable, while the signatures of NVIDIA's bindings change between
releases.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from einloom._errors import DeviceError
from einloom._storage.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

_SUM = 0  # ncclRedOp_t
_BYTES, _DATA_TYPES = 1, {INT32: 2, INT64: 4, FLOAT32: 7, FLOAT64: 8}  # ncclDataType_t


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_PARAMETERS: dict[str, list[Any]] = {
    "ncclGetVersion": [POINTER(c_int)],
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "ncclSend": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclRecv": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclGroupStart": [],
    "ncclGroupEnd": [],
    "ncclGetErrorString": [c_int],
}


def open_library() -> Any:
    """The copy that the process has loaded, such as PyTorch's, or else that of the wheel or the system."""
    return ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)


@cache
def _library() -> Any:
    library = open_library()
    for name, parameters in _PARAMETERS.items():
        getattr(library, name).argtypes = parameters
    library.ncclGetErrorString.restype = c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        cause = _library().ncclGetErrorString(status).decode(errors="replace")
        raise DeviceError(f"NCCL failed in {name}: {cause}")


@cache
def version() -> str | None:
    """None if NCCL is absent."""
    try:
        _library()
    except (RuntimeError, OSError, AttributeError):  # not found, not loadable, or too old for a function
        return None
    _call("ncclGetVersion", byref(code := c_int()))
    return f"{code.value // 10_000}.{code.value // 100 % 100}.{code.value % 100}"


def unique_id() -> bytes:
    _call("ncclGetUniqueId", byref(made := _UniqueId()))
    return bytes(made)


class Communicator:
    """Of the current GPU. It lasts as long as the process, since destroying it would wait for every graph with it."""

    def __init__(self, unique_id: bytes, rank: int, count: int, stream: int) -> None:
        self._handle, self._stream = c_void_p(), stream
        _call("ncclCommInitRank", byref(self._handle), count, _UniqueId.from_buffer_copy(unique_id), rank)

    def all_reduce(self, source: int, target: int, count: int, dtype: DType) -> None:
        _call("ncclAllReduce", source, target, count, _DATA_TYPES[dtype], _SUM, self._handle, self._stream)

    def all_gather(self, source: int, target: int, nbytes: int) -> None:
        _call("ncclAllGather", source, target, nbytes, _BYTES, self._handle, self._stream)

    def send(self, address: int, nbytes: int, peer: int) -> None:
        _call("ncclSend", address, nbytes, _BYTES, peer, self._handle, self._stream)

    def receive(self, address: int, nbytes: int, peer: int) -> None:
        _call("ncclRecv", address, nbytes, _BYTES, peer, self._handle, self._stream)


@contextmanager
def at_once() -> Iterator[None]:
    """Sends and receives that would wait for each other if they went one by one."""
    _call("ncclGroupStart")
    try:
        yield
    finally:
        _call("ncclGroupEnd")
