"""One GGUF file: its metadata, and where its tensors lie.

The gguf package's reader takes seconds over a vocabulary and trusts every count in the file, so the header is parsed
here. The package supplies the types' sizes and dequantises.
"""

from __future__ import annotations

import hashlib
import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from einloom._errors import CheckpointError
from einloom._formats.files import MAX_DOCUMENT_BYTES
from einloom._formats.safetensors import StoredTensor, map_file
from einloom._integers import round_up
from einloom._records import record
from einloom._storage.allocation import allocate_pages
from einloom._storage.block_rows import dequantise, row_chunks
from einloom._storage.block_table import FORMATS
from einloom._storage.dtypes import FLOAT32

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_VALUES = 4_000_000  # in all the metadata; the largest vocabularies need a third of this
_MAX_ENTRIES = 65_536  # keys, and tensors
_MAX_NESTING = 4
_MAX_RANK = 4
_LONG_LIST = 1024  # of strings, which only a vocabulary is
_MAX_NAME_BYTES = 1024  # of a key or a tensor
# GGML's number, weights in a block and bytes in a block, for the types that are read without the slow-loading package.
_NATIVE = {0: ("F32", 1, 4), 1: ("F16", 1, 2), 30: ("BF16", 1, 2)} | {
    format_.ggml_type: (name.upper(), format_.block, format_.bytes) for name, format_ in FORMATS.items()
}
_FLOATS = ("F32", "F16", "BF16")


@record
class GgufTensor(StoredTensor):
    @property
    def dtype(self) -> np.dtype[Any]:
        return super().dtype if self.dtype_code in _FLOATS else FLOAT32

    @property
    def block_format(self) -> str | None:
        return self.dtype_code.lower() if self.dtype_code.lower() in FORMATS else None

    @property
    def is_converted(self) -> bool:
        return self.dtype_code not in _FLOATS and self.block_format is None

    def contents(self) -> NDArray[Any]:
        """Its floats, or its blocks as bytes in place of its last axis."""
        return self.array() if self.dtype_code in _FLOATS else self.raw().reshape(*self.shape[:-1], -1)

    def array(self) -> NDArray[Any]:
        if self.dtype_code in _FLOATS:
            return super().array()
        rows = self.raw().reshape(math.prod(self.shape[:-1]), -1)
        if format_ := FORMATS.get(self.dtype_code.lower()):
            values = dequantise(rows.reshape(len(rows), -1, format_.bytes), format_)
        else:
            values = self._dequantised_by_package(rows)
        self.release()
        return values.reshape(self.shape)

    def _dequantised_by_package(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        import gguf

        values, kind = allocate_pages((len(rows), self.shape[-1]), FLOAT32), gguf.GGMLQuantizationType[self.dtype_code]
        try:
            for chunk in row_chunks(*values.shape):
                with np.errstate(all="ignore"):
                    values[chunk] = gguf.quants.dequantize(rows[chunk], kind)
        except NotImplementedError as error:
            raise CheckpointError(
                f"{self.path}: {self.name!r} is stored as {self.dtype_code}, which cannot be dequantised; "
                "use the model's Q8_0 or Q4_0 file"
            ) from error
        return values


@record
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    mapping: mmap.mmap  # that the metadata was read from
    metadata_end: int
    has_skipped_texts: bool  # then a long list of strings is just `[None]`

    def digest_of_metadata(self) -> str:
        return hashlib.sha256(self.mapping[: self.metadata_end]).hexdigest()


class TypedValue(NamedTuple):
    """A value just as a file has it, with GGUF's numbers for its type and its elements'. Strings are bytes."""

    content: Any
    kind: int
    element_kind: int | None


class _Listed(NamedTuple):
    """A tensor as the header lists it."""

    name: str
    dtype_code: str
    shape: tuple[int, ...]
    offset: int  # from the end of the header
    size: int  # in bytes


def read_gguf_file(path: Path, skips_long_texts: bool = False) -> GgufFile:
    header = _Header(path, map_file(path), skips_long_texts)
    if header.take(4) != b"GGUF":
        header.damaged("it does not start with GGUF")
    if (version := header.number("I")) not in (2, 3):
        raise CheckpointError(
            f"{path} is GGUF version {version}; einloom reads little-endian files of versions 2 and 3"
        )
    tensor_count, key_count = header.number("Q"), header.number("Q")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        header.damaged(f"it claims more than {_MAX_ENTRIES:,} tensors or keys")
    metadata = dict(header.key_and_value() for _ in range(key_count))
    metadata_end = header.position
    entries = [header.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        header.damaged("its general.alignment is not a power of two")
    # Any order will do. But a wrong offset also sorts to a wrong place, so the fault is named in the order of the list.
    if _misplacement(sorted(entries, key=lambda entry: entry.offset), alignment):
        header.damaged(str(_misplacement(entries, alignment)))

    data_start = round_up(header.position, alignment)
    tensors = {}
    for name, dtype_code, shape, offset, size in entries:
        if name in tensors:
            header.damaged(f"{name!r} is listed twice")
        start = data_start + offset
        tensors[name] = GgufTensor(path, name, dtype_code, shape, header.data, start, start + size)
    _require_whole(path, len(header.data), list(tensors.values()))
    return GgufFile(path, metadata, tensors, header.data, metadata_end, header.has_skipped_texts)


def read_whole_metadata(file: GgufFile) -> dict[str, Any]:
    return _Header(file.path, file.mapping).metadata_again()


def read_typed_metadata(path: Path, mapping: mmap.mmap) -> dict[str, TypedValue]:
    """So that it can be written again."""
    return _VerbatimHeader(path, mapping).metadata_again()


def _misplacement(entries: list[_Listed], alignment: int) -> str | None:
    """What is wrong with the first tensor that does not start where the one before it ends.

    llama.cpp allows no gaps either, and a gap is the only sign of a type or a shape that has become too small.
    """
    end, before = 0, "the header"
    for entry in entries:
        if entry.offset % alignment:
            return f"{entry.name!r} is at offset {entry.offset:,}, which is not a multiple of {alignment:,}"
        if entry.offset < end:
            return f"{entry.name!r} overlaps {before} by {end - entry.offset:,} bytes"
        if entry.offset > end:
            return f"{entry.name!r} starts {entry.offset - end:,} bytes after the end of {before}"
        end = round_up(entry.offset + entry.size, alignment)
        before = f"{entry.name!r} ({entry.dtype_code} {list(entry.shape)})"
    return None


def _require_whole(path: Path, size: int, tensors: list[GgufTensor]) -> None:
    if cut_off := sorted((tensor for tensor in tensors if tensor.stop > size), key=lambda tensor: tensor.start):
        more = f" and the {len(cut_off) - 1:,} after it" if len(cut_off) > 1 else ""
        raise CheckpointError(
            f"{path} is truncated: it has {size:,} of {cut_off[-1].stop:,} bytes, which cuts off the tensor "
            f"{cut_off[0].name!r}{more}; delete it and fetch it again"
        )


class _Header:
    def __init__(self, path: Path, data: mmap.mmap, skips_long_texts: bool = False) -> None:
        self.data, self.position = data, 0
        self._skips_long_texts, self.has_skipped_texts = skips_long_texts, False
        self._path, self._values_left = path, _MAX_VALUES
        self._limit = min(len(data), MAX_DOCUMENT_BYTES)
        self._place = "at its start"  # of what is being read, for messages

    def damaged(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self._path} is damaged or not a GGUF file: {cause}; delete it and fetch it again")

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > self._limit:
            self._overrun()
        return self.data[start : self.position]

    def _overrun(self) -> NoReturn:
        if self.position > MAX_DOCUMENT_BYTES:
            self.damaged(f"its header is longer than {MAX_DOCUMENT_BYTES:,} bytes, going by a length {self._place}")
        raise CheckpointError(
            f"{self._path} is truncated: its {len(self.data):,} bytes end in the header, {self._place}; "
            "delete it and fetch it again"
        )

    def number(self, code: str) -> int:
        return int.from_bytes(self.take(struct.calcsize(f"<{code}")), "little")

    def metadata_again(self) -> dict[str, Any]:
        """Of a file that has been read before."""
        self.take(struct.calcsize("<4sIQ"))  # the magic number, the version and the count of tensors
        return dict(self.key_and_value() for _ in range(self.number("Q")))

    def strings(self, count: int) -> list[Any]:
        if self._skips_long_texts and count >= _LONG_LIST and self._skip_strings(count):
            return [None]
        take, length = self.take, _LENGTH.unpack
        return [take(*length(take(_LENGTH.size))).decode(errors="replace") for _ in range(count)]

    def _skip_strings(self, count: int) -> bool:
        """False if they overrun, which reading them then reports."""
        data, position, length_at = self.data, self.position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                position += length_at(data, position)[0] + 8
        except (struct.error, OverflowError):
            return False
        if position <= self._limit:
            self.position, self.has_skipped_texts = position, True
        return position <= self._limit

    def key_and_value(self) -> tuple[str, Any]:
        key = self._name()
        self._place = f"in the value of {key!r}"
        (value,) = self.values(self.number("I"), 1)
        self._place = f"after the value of {key!r}"
        return key, value

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            self.damaged(f"its metadata goes over {_MAX_VALUES:,} values {self._place}")
        if depth > _MAX_NESTING:
            self.damaged(f"it has lists nested over {_MAX_NESTING} deep {self._place}")
        if kind == STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self.values(self.number("I"), self.number("Q"), depth + 1) for _ in range(count)]
        if kind not in _NUMBERS:
            self.damaged(f"it has the unknown type {kind} {self._place}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def tensor_entry(self) -> _Listed:
        name = self._name()
        self._place = f"in the entry of the tensor {name!r}"
        if not 0 < (rank := self.number("I")) <= _MAX_RANK:
            self.damaged(f"{name!r} has {rank:,} axes")
        shape = tuple(self.number("Q") for _ in range(rank))[::-1]
        dtype_code, block_weights, block_bytes = self._tensor_type(name, self.number("I"))
        if not all(shape):
            self.damaged(f"{name!r} has the empty shape {list(shape)}")
        if shape[-1] % block_weights:
            self.damaged(f"{name!r} has rows of {shape[-1]:,}, which are not whole {dtype_code} blocks")
        offset = self.number("Q")
        self._place = f"after the entry of the tensor {name!r}"
        return _Listed(name, dtype_code, shape, offset, math.prod(shape) // block_weights * block_bytes)

    def _name(self) -> str:
        """Bounded, so that a wrong length is found where it is, and no message quotes half a file."""
        if (length := self.number("Q")) > _MAX_NAME_BYTES:
            self.damaged(f"it has a name of {length:,} bytes {self._place}")
        return self.take(length).decode(errors="replace")

    def _tensor_type(self, name: str, number: int) -> tuple[str, int, int]:
        if number in _NATIVE:
            return _NATIVE[number]
        from gguf import GGML_QUANT_SIZES

        for kind, (weights, size) in GGML_QUANT_SIZES.items():
            if kind == number:
                return kind.name, weights, size
        raise CheckpointError(
            f"{self._path}: {name!r} has the unknown type {number}; use the model's Q8_0 or Q4_0 file"
        )


class _VerbatimHeader(_Header):
    def strings(self, count: int) -> list[Any]:
        return [self.take(self.number("Q")) for _ in range(count)]

    def key_and_value(self) -> tuple[str, Any]:
        key, kind = self._name(), self.number("I")
        if kind != _ARRAY:
            return key, TypedValue(self.values(kind, 1)[0], kind, None)
        element_kind = self.number("I")
        return key, TypedValue(self.values(element_kind, self.number("Q")), kind, element_kind)
