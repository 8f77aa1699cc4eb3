"""Writing one GGUF file, a tensor at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from einloom._formats.files import replacing
from einloom._formats.gguf.file import TypedValue
from einloom._storage.dtypes import BYTE, Array

# A value is a TypedValue, or a plain one that gets the type in which llama.cpp looks for such a value.
Metadata = dict[str, Any]
OnWritten = Callable[[int, str], None]  # with the number of tensors so far, and the last one's name

_SCALAR_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}
_ELEMENT_TYPES = _SCALAR_TYPES | {int: GGUFValueType.INT32}


class PendingTensor(NamedTuple):
    name: str
    dtype_code: str  # such as F16 or Q4_K
    shape: tuple[int, ...]
    read: Callable[[], Array]  # its floats or its blocks, which are made in their turn and dropped before the next
    release: Callable[[], None] = lambda: None  # called once they are written


def bits_per_weight(dtype_code: str) -> float:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype_code]]
    return 8 * size / weights


def write_gguf_file(
    path: Path, family: str, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor], on_written: OnWritten
) -> None:
    """`path` is replaced in one step at the end, or not at all."""
    with replacing(path) as scratch, closing(gguf.GGUFWriter(scratch, family)) as writer:
        for key, value in metadata.items():
            _add_value(writer, key, value)
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType[tensor.dtype_code]
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            # With any dtype but bytes, the writer takes the shape as one of weights.
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for count, tensor in enumerate(tensors, 1):
            writer.write_tensor_data(_TensorBytes(tensor.read()))  # type: ignore[arg-type]
            tensor.release()
            on_written(count, tensor.name)


def _add_value(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, TypedValue):
        content, kind = value.content, GGUFValueType(value.kind)
        element_kind = None if value.element_kind is None else GGUFValueType(value.element_kind)
    elif isinstance(value, list):
        content, kind, element_kind = value, GGUFValueType.ARRAY, _ELEMENT_TYPES[type(value[0])]
    else:
        content, kind, element_kind = value, _SCALAR_TYPES[type(value)], None
    if content != []:  # which the writer refuses, and which says no more than its absence
        writer.add_key_value(key, content, kind, element_kind)


class _TensorBytes:
    """What the writer uses of an array. NumPy's own `tofile` would not say why a write failed."""

    def __init__(self, array: Array) -> None:
        self._bytes = np.ascontiguousarray(array).reshape(-1).view(BYTE)
        self.nbytes = array.nbytes

    def tofile(self, file: IO[bytes]) -> None:
        file.write(self._bytes.data)
