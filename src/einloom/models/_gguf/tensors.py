"""A model's weights as a GGUF file's tensors: the type of each, and how its bytes are made when their turn comes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from einloom._engine.stepper import Params
from einloom._errors import CheckpointError, warn
from einloom._formats.deferred import Deferred
from einloom._formats.gguf.links import TensorLink, row_axis_of
from einloom._formats.gguf.presenting import PresentedTensor
from einloom._formats.gguf.writer import PendingTensor, bits_per_weight
from einloom._quantisers.rows import WRITABLE, quantise
from einloom._records import record
from einloom._storage.block_panels import first_unrepresented
from einloom._storage.block_table import FORMATS, BlockFormat
from einloom._storage.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import Storage
from einloom.models._adapter import fold, untied
from einloom.models._architecture.base import Architecture
from einloom.models._gguf.hyperparameters import FileLayout
from einloom.models._mixes import fitting, is_mixed, mixed_formats
from einloom.models._params import SWAPPED_DEPTH

FLOAT_CODES = {FLOAT32: "F32", FLOAT16: "F16", BFLOAT16: "BF16"}
# For a matrix that has changed, and whose own format we can only read. Narrowest first.
_STAND_INS = ("q4_k", "q5_k", "q6_k", "q8_0")


class _Content(NamedTuple):
    dtype_code: str
    read: Callable[[], Array]  # floats, or bytes in place of the last axis


@record
class _Weight:
    """A parameter on its way to the file."""

    name: str
    values: Deferred  # with any adapter folded in
    storage: Storage  # without
    is_adapted: bool
    source: PresentedTensor | None  # in the file that the model came from
    link: TensorLink
    stored_name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.link.stored_shape(self.values.shape)

    @property
    def was_quantised(self) -> bool:
        return isinstance(self.storage, InBlocks) or (self.source is not None and self.source.is_converted)

    def floats(self) -> Array:
        return self.link.rows_for_file(self.values.read())

    def content(self, dtype_code: str, read_rows: Callable[[], Array]) -> _Content:
        """Puts the rows in the file's order."""

        def read() -> Array:
            rows = read_rows().reshape(*self.shape[:-1], -1)
            return self.link.rows.applied(rows, row_axis_of(self.stored_name, rows.ndim))

        return _Content(dtype_code, read)

    def as_in_source(self) -> _Content | None:
        """If loading has only converted it."""
        source = self.source
        if source is None or not source.has_one_type or source.shape != self.storage.shape:
            return None
        is_same = np.array_equal(self.storage.peek(), source.array())
        return _Content(source.dtype_code, source.in_file_form) if is_same else None


def pending_tensors(
    layout: FileLayout, params: Params, stored: Mapping[str, PresentedTensor], quantize: str | None
) -> tuple[Architecture, dict[str, PendingTensor]]:
    """By parameter, with any adapter folded in, and the architecture that results. `stored` is of a GGUF source."""
    model: Architecture = layout.model
    if layout.architecture.needs_head:
        model, params = untied(model, params)
    plain, weights = fold(model, params)
    wanted = mixed_formats(plain, quantize)
    matrices = {layer.weight: layer for layer in plain.matrices()}
    adapted = {update.layer.weight for update in model.updates.values()}
    tensors, rounds_update_away = {}, False
    for name, values in weights.items():
        held_as = model.aliases.get(name, name)  # folding may have untied the head
        stored_name, link = layout.architecture.stored_as(name)
        storage, is_adapted = params[held_as]._value.stored(), name in adapted
        weight = _Weight(name, values, storage, is_adapted, stored.get(held_as), link, stored_name)
        rounds_update_away |= is_adapted and weight.was_quantised
        if name in matrices:
            content = _matrix(weight, wanted.get(name), quantize is not None and is_mixed(matrices[name]))
        else:
            content = _small(weight)
        tensors[name] = PendingTensor(stored_name, content.dtype_code, weight.shape, content.read, storage.drop_pages)
    if rounds_update_away:  # such weights lie on their format's grid, so an update of under half a step is lost whole
        warn(
            "the model is quantised, and quantising it again can lose most of what the adapter learnt; convert the "
            "unquantised model, or use `einloom merge` and convert its folder with --quantize q8_0"
        )
    return plain, tensors


def _small(weight: _Weight) -> _Content:
    """A logarithm and its inverse would not give the source's last bits back."""
    if weight.link.values and (original := weight.as_in_source()) and original.dtype_code == "F32":
        return original
    return weight.content("F32", lambda: weight.floats().astype(FLOAT32, copy=False))


def _matrix(weight: _Weight, wanted: BlockFormat | None, narrows: bool) -> _Content:
    own_code, blocks = _own_blocks(weight)
    if own_code is not None and (wanted is None or bits_per_weight(own_code) <= wanted.bits_per_weight):
        if blocks is not None and not weight.is_adapted:
            return blocks
        wanted = _writable_like(own_code, weight.shape[-1])
    if wanted is not None:
        return weight.content(wanted.name.upper(), partial(_quantised, weight, wanted))
    if narrows:  # its rows fit no block
        return weight.content("F16", partial(_as_float16, weight))
    return weight.content(FLOAT_CODES[weight.values.dtype], weight.floats)


def _own_blocks(weight: _Weight) -> tuple[str | None, _Content | None]:
    """The type of the blocks that a matrix is held in, or was converted from, and those if a file can take them."""
    storage, link = weight.storage, weight.link
    if not isinstance(storage, InBlocks):
        original = weight.as_in_source() if weight.source and weight.source.is_converted else None
        return original.dtype_code if original else None, original
    code, rank = storage.format.name.upper(), len(storage.shape)
    if not link.columns.is_idle and storage.encoding.axes == SWAPPED_DEPTH:
        return code, weight.content(code, partial(_held_rows, weight.name, storage))
    if storage.shape != weight.values.shape or storage.encoding.axes != (rank - (2 if link.is_transposed else 1),):
        return None, None
    if (columns := link.columns.of_blocks(storage.format.block, 1)) is None:
        return code, None
    return code, weight.content(code, lambda: columns.applied(_held_rows(weight.name, storage), 1))


def _held_rows(name: str, storage: InBlocks) -> Array:
    rows = storage.rows()
    if (place := first_unrepresented(rows, storage.format)) is not None:
        raise CheckpointError(
            f"{name!r} has weights in row {place[0]} that are not finite, or were too large for {storage.format}; "
            "load the model's floats without quantize to find them"
        )
    return rows


def _writable_like(dtype_code: str, depth: int) -> BlockFormat | None:
    if dtype_code.lower() in WRITABLE:
        return FORMATS[dtype_code.lower()]
    wide_enough = (name for name in _STAND_INS if FORMATS[name].bits_per_weight >= bits_per_weight(dtype_code))
    return fitting(next(wide_enough, _STAND_INS[-1]), depth)


def _quantised(weight: _Weight, format_: BlockFormat) -> Array:
    matrix = weight.floats().reshape(-1, weight.shape[-1])
    rows = quantise(matrix, format_)
    if (place := first_unrepresented(rows, format_)) is not None:
        output, block = place
        run = matrix[output, block * format_.block :][: format_.block]
        raise _unrepresented(weight.name, format_.name, output, run)
    return rows


def _as_float16(weight: _Weight) -> Array:
    matrix = weight.floats().reshape(-1, weight.shape[-1])
    with np.errstate(over="ignore"):
        narrowed = matrix.astype(FLOAT16)
    if not (finite := np.isfinite(narrowed).all(axis=1)).all():
        output = int(finite.argmin())
        raise _unrepresented(weight.name, "float16", output, matrix[output])
    return narrowed


def _unrepresented(name: str, format_name: str, output: int, weights: Array) -> CheckpointError:
    worst = float(weights[np.abs(weights.astype(FLOAT32)).argmax()])  # which is a NaN, if there is one
    way_out = "write the model without quantising it" if np.isfinite(worst) else "the weights are damaged or diverged"
    return CheckpointError(
        f"{name!r} has the weight {worst:g} in row {output}, which {format_name} cannot hold; {way_out}"
    )
