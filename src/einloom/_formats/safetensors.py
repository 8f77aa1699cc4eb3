"""One safetensors file: mapped for reading, written atomically.

The safetensors package copies each tensor out of the file and needs all of them in memory to write one, so both
directions are done here.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from einloom._errors import CheckpointError
from einloom._formats.deferred import Deferred
from einloom._formats.files import MAX_DOCUMENT_BYTES, parse_object, replacing
from einloom._records import record

_LENGTH_BYTES = 8
_MAX_RANK = 32
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_DATA_ALIGNMENT = 64
_HASHED_AT_ONCE = 16 << 20
_MAPPED_AT_ONCE = 2 << 20  # touching one page of a file can make this much around it resident


@record
class StoredTensor:
    """Where a tensor lies in a mapped file."""

    path: Path
    name: str
    dtype_code: str
    shape: tuple[int, ...]
    mapping: mmap.mmap
    start: int
    stop: int

    @property
    def dtype(self) -> np.dtype[Any]:
        # Checked here and not with the header, so that a leftover buffer of an odd type does no harm.
        if self.dtype_code not in _DTYPES:
            raise CheckpointError(
                f"{self.path}: {self.name!r} is stored as {self.dtype_code}, which einloom does not read; "
                f"use a file whose types are among {', '.join(_DTYPES)}"
            )
        return _DTYPES[self.dtype_code]

    @property
    def block_format(self) -> str | None:
        """The quantised format that kernels can read it in, if it is stored in one."""
        return None

    @property
    def is_converted(self) -> bool:
        """Whether it is stored in a format that no kernel reads."""
        return False

    def raw(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.mapping, np.uint8, self.stop - self.start, self.start)

    def array(self) -> NDArray[Any]:
        """A read-only view of the file, or a copy if its writer left the tensor misaligned."""
        view = self.raw().view(self.dtype)
        return (view if view.flags.aligned else view.copy()).reshape(self.shape)

    def release(self) -> None:
        """Drop the pages in and around the tensor from the resident set. Reading brings them back."""
        if hasattr(mmap, "MADV_DONTNEED") and self.stop > self.start:
            start = max(self.start - self.start % _MAPPED_AT_ONCE - _MAPPED_AT_ONCE, 0)
            self.mapping.madvise(mmap.MADV_DONTNEED, start, self.stop + 2 * _MAPPED_AT_ONCE - start)


@record
class TensorFile:
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def read_tensor_file(path: Path) -> TensorFile:
    return _tensors_in(map_file(path), path)


def read_tensor_bytes(content: bytes, path: Path) -> TensorFile:
    """Of a small file that has been read already."""
    require_size(path, len(content), _LENGTH_BYTES)
    mapping = mmap.mmap(-1, len(content))
    mapping.write(content)
    return _tensors_in(mapping, path)


def _tensors_in(mapping: mmap.mmap, path: Path) -> TensorFile:
    header_bytes = int.from_bytes(mapping[:_LENGTH_BYTES], "little")
    if header_bytes > MAX_DOCUMENT_BYTES:
        raise _damaged(path, "it does not start with a safetensors header")
    data_start = _LENGTH_BYTES + header_bytes
    require_size(path, len(mapping), data_start)

    header = parse_object(mapping[_LENGTH_BYTES:data_start], f"the header of {path}")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _damaged(path, "its metadata is not a table of strings")
    tensors = {name: _locate(path, name, entry, mapping, data_start) for name, entry in header.items()}

    end = data_start
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.stop)):
        if tensor.start != end:
            raise _damaged(path, f"{tensor.name!r} does not start where the tensor before it ends")
        end = tensor.stop
    require_size(path, len(mapping), end)
    if len(mapping) > end:
        raise _damaged(path, f"{len(mapping) - end:,} bytes follow the last tensor")
    return TensorFile(tensors, metadata)


def fingerprint(config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> str:
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode(errors="replace"))
        with memoryview(tensor.mapping) as view:
            for start in range(tensor.start, tensor.stop, _HASHED_AT_ONCE):
                digest.update(view[start : min(start + _HASHED_AT_ONCE, tensor.stop)])
                tensor.release()
    return digest.hexdigest()


def write_tensor_file(path: Path, arrays: Mapping[str, Deferred], metadata: dict[str, str]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        _write_tensors(file, path, arrays, metadata)


def tensor_bytes(path: Path, arrays: Mapping[str, Deferred], metadata: dict[str, str]) -> bytes:
    """The contents of a small file that is written later."""
    file = io.BytesIO()
    _write_tensors(file, path, arrays, metadata)
    return file.getvalue()


def _write_tensors(file: BinaryIO, path: Path, arrays: Mapping[str, Deferred], metadata: dict[str, str]) -> None:
    # With the widest elements first, every tensor is aligned although the format allows no gaps.
    names = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name))
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        shape, dtype = arrays[name].shape, arrays[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _DATA_ALIGNMENT)
    if len(text) > MAX_DOCUMENT_BYTES:
        raise CheckpointError(f"cannot write {path}: its header would exceed {MAX_DOCUMENT_BYTES:,} bytes")

    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in names:
        values = np.ascontiguousarray(arrays[name].read())
        file.write(values.reshape(-1).view(np.uint8).data)
        del values


def map_file(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            require_size(path, os.fstat(file.fileno()).st_size, _LENGTH_BYTES)
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    if mapping[:12] == b"version http":
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its repository")
    return mapping


def _locate(path: Path, name: str, entry: object, mapping: mmap.mmap, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]} if (
            len(shape) <= _MAX_RANK
            and all(type(number) is int and number >= 0 for number in (*shape, start, stop))
            and start <= stop
            and math.prod(extent or 1 for extent in shape) < 2**56
        ):
            if code in _DTYPES and math.prod(shape) * _DTYPES[code].itemsize != stop - start:
                raise _damaged(path, f"{name!r} has {stop - start:,} bytes, which does not fit {code} {shape}")
            return StoredTensor(path, name, code, tuple(shape), mapping, data_start + start, data_start + stop)
    raise _damaged(path, f"{name!r} has no valid dtype, shape and data_offsets in the header")


def require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CheckpointError(
            f"{path} is truncated: it has {size:,} bytes and needs at least {needed:,}; delete it and fetch it again"
        )


def _damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged or not a safetensors file: {cause}; delete it and fetch it again")
