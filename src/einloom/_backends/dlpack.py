"""DLPack for what NumPy cannot describe: bfloat16, and memory on a GPU.

NumPy still makes and takes the capsules, so that their lifetimes are handled in C; only two fields are relabelled.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from einloom._errors import DeviceError
from einloom._storage.dtypes import BFLOAT16, Array, DType

HOST, CUDA, METAL = 1, 2, 8
_UNSIGNED, _BFLOAT = 1, 4
_VERSIONED_HEADER_BYTES = 32

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHeader(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Producer:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST, 0


class _ForeignArray:
    def __init__(self, owner: object, address: int, dtype: DType, shape: tuple[int, ...], read_only: bool) -> None:
        self._owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, read_only), "typestr": dtype.str, "shape": shape}


def stand_in(owner: object, address: int, dtype: DType, shape: tuple[int, ...], read_only: bool) -> Array:
    """An array that describes memory on a device and keeps `owner` alive. Its elements must never be touched."""
    return np.asarray(_ForeignArray(owner, address, _plain(dtype), shape, read_only)).view(dtype)


def export(array: Array, device: tuple[int, int] = (HOST, 0), **options: Any) -> Any:
    capsule = array.view(_plain(array.dtype)).__dlpack__(**options)
    labels = _labels(capsule)
    labels.device_type, labels.device_id = device
    if array.dtype == BFLOAT16:
        labels.code = _BFLOAT
    return capsule


def described(producer: Any, **options: Any) -> Array:
    """The producer's memory as an array, which is only a stand-in unless that memory is the host's."""
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # it predates DLPack 1.0
            capsule = producer.__dlpack__(**options)
        labels = _labels(capsule)
        is_bfloat = labels.code == _BFLOAT
        labels.device_type, labels.device_id, labels.code = HOST, 0, _UNSIGNED if is_bfloat else labels.code
        array = np.from_dlpack(_Producer(capsule))
    except (BufferError, RuntimeError, ValueError) as error:
        raise DeviceError(f"cannot take this {type(producer).__name__} through DLPack: {error}") from error
    return array.view(BFLOAT16) if is_bfloat else array


def location_of(data: Any) -> tuple[int, int] | None:
    """Where another library's array lies."""
    if isinstance(data, np.ndarray) or not hasattr(type(data), "__dlpack_device__"):
        return None
    try:
        kind, number = data.__dlpack_device__()
    except (TypeError, ValueError, BufferError):  # this array is of a kind that its library cannot export
        return None
    return int(kind), int(number)


def _plain(dtype: DType) -> DType:
    return np.dtype(np.uint16) if dtype == BFLOAT16 else dtype


def _labels(capsule: Any) -> _TensorHeader:
    name = _name_of(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise ValueError("it gave no unused DLPack capsule")
    return _TensorHeader.from_address(
        _address_in(capsule, name) + (_VERSIONED_HEADER_BYTES if name != b"dltensor" else 0)
    )
