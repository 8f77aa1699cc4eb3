"""A model's weights as a GGUF file's tensors: the type of each, and how its bytes are made when their turn comes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from einloom._engine.stepper import Params
from einloom._errors import CheckpointError
from einloom._formats.deferred import Deferred
from einloom._formats.gguf.tensor_names import ROPE_DIVISORS, gguf_name
from einloom._formats.gguf.writer import PendingTensor, bits_per_weight
from einloom._formats.safetensors import StoredTensor
from einloom._quantisers.rows import WRITABLE, quantise
from einloom._storage.block_panels import first_unrepresented
from einloom._storage.block_table import FORMATS, BlockFormat
from einloom._storage.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array
from einloom._storage.quantised_storage import QuantisedStorage
from einloom._storage.storage import Storage
from einloom.models._adapter import fold
from einloom.models._architecture.decoder import Decoder
from einloom.models._families.llama import Llama
from einloom.models._gguf.hyperparameters import llama_like, rope_divisors
from einloom.models._mixes import fitting, mixed_formats

FLOAT_CODES = {FLOAT32: "F32", FLOAT16: "F16", BFLOAT16: "BF16"}
# For a matrix that has changed, and whose own format we can only read. Narrowest first.
_STAND_INS = ("q4_k", "q5_k", "q6_k", "q8_0")


class _Content(NamedTuple):
    dtype_code: str
    read: Callable[[], Array]  # with a row of the array for each of the tensor's


def pending_tensors(
    decoder: Decoder, params: Params, stored: Mapping[str, StoredTensor], quantize: str | None
) -> tuple[Decoder, list[PendingTensor]]:
    """With any adapter folded in, and the architecture that results. `stored` are the tensors of a GGUF source."""
    plain, weights = fold(decoder, params)
    assert isinstance(plain, Decoder)
    wanted, tensors = mixed_formats(plain, quantize), []
    if (divisors := rope_divisors(plain)) is not None:
        tensors.append(PendingTensor(ROPE_DIVISORS, "F32", divisors.shape, divisors.copy))
    for name, weight in weights.items():
        held_as = decoder.aliases.get(name, name)  # folding may have untied the head
        storage = params[held_as]._value.stored()
        if len(weight.shape) == 1:
            content = _Content("F32", weight.astype(FLOAT32).read)
        else:
            blocks = _own_blocks(name, storage, stored.get(held_as))
            is_adapted = name.removesuffix(".weight") in decoder.updates
            content = _matrix(name, weight, blocks, is_adapted, wanted.get(name), quantize is not None)
        read = (
            partial(_in_rotary_pairs, content.read, llama_like(plain).heads.dim)
            if _is_paired(plain, name)
            else content.read
        )
        tensors.append(PendingTensor(gguf_name(name), content.dtype_code, weight.shape, read, storage.drop_pages))
    return plain, tensors


def _own_blocks(name: str, storage: Storage, stored: StoredTensor | None) -> _Content | None:
    """The blocks that a matrix is held in, or else those of its file, if it has only been converted from them."""
    if isinstance(storage, QuantisedStorage) and storage.encoding.axes == (1,):
        return _Content(storage.format.name.upper(), partial(_held_rows, name, storage))
    if stored is None or stored.dtype_code in FLOAT_CODES.values() or stored.shape != storage.shape:
        return None
    if not np.array_equal(storage.peek(), stored.array()):
        return None
    return _Content(stored.dtype_code, lambda: stored.raw().reshape(stored.shape[0], -1))


def _held_rows(name: str, storage: QuantisedStorage) -> Array:
    rows = storage.rows()
    if (place := first_unrepresented(rows, storage.format)) is not None:
        raise CheckpointError(
            f"{name!r} has weights in row {place[0]} that are not finite, or were too large for {storage.format}; "
            "load the model's floats without quantize to find them"
        )
    return rows


def _matrix(
    name: str, weight: Deferred, blocks: _Content | None, is_adapted: bool, wanted: BlockFormat | None, narrows: bool
) -> _Content:
    if blocks is not None and (wanted is None or bits_per_weight(blocks.dtype_code) <= wanted.bits_per_weight):
        if not is_adapted:
            return blocks
        wanted = _writable_like(blocks.dtype_code, weight.shape[1])
    if wanted is not None:
        return _Content(wanted.name.upper(), partial(_quantised, name, weight, wanted))
    if narrows:  # its rows fit no block
        return _Content("F16", partial(_as_float16, name, weight))
    return _Content(FLOAT_CODES[weight.dtype], weight.read)


def _writable_like(dtype_code: str, depth: int) -> BlockFormat | None:
    if dtype_code.lower() in WRITABLE:
        return FORMATS[dtype_code.lower()]
    wide_enough = (name for name in _STAND_INS if FORMATS[name].bits_per_weight >= bits_per_weight(dtype_code))
    return fitting(next(wide_enough, _STAND_INS[-1]), depth)


def _quantised(name: str, weight: Deferred, format_: BlockFormat) -> Array:
    matrix = weight.read()
    rows = quantise(matrix, format_)
    if (place := first_unrepresented(rows, format_)) is not None:
        output, block = place
        run = matrix[output, block * format_.block :][: format_.block]
        raise _unrepresented(name, format_.name, output, run)
    return rows


def _as_float16(name: str, weight: Deferred) -> Array:
    matrix = weight.read()
    with np.errstate(over="ignore"):
        narrowed = matrix.astype(FLOAT16)
    if not (finite := np.isfinite(narrowed).all(axis=1)).all():
        output = int(finite.argmin())
        raise _unrepresented(name, "float16", output, matrix[output])
    return narrowed


def _unrepresented(name: str, format_name: str, output: int, weights: Array) -> CheckpointError:
    worst = float(weights[np.abs(weights.astype(FLOAT32)).argmax()])  # which is a NaN, if there is one
    way_out = "write the model without quantising it" if np.isfinite(worst) else "the weights are damaged or diverged"
    return CheckpointError(
        f"{name!r} has the weight {worst:g} in row {output}, which {format_name} cannot hold; {way_out}"
    )


def _is_paired(decoder: Decoder, name: str) -> bool:
    """For a Llama, llama.cpp rotates neighbouring features, where Transformers rotates a head's two halves."""
    return type(decoder.family) is Llama and name.split(".")[-2] in ("q_proj", "k_proj")


def _in_rotary_pairs(read: Callable[[], Array], dim: int) -> Array:
    rows = read()
    return rows.reshape(len(rows) // dim, 2, dim // 2, -1).swapaxes(1, 2)
