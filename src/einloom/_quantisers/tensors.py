"""`el.quantize`."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._errors import ArgumentError, DataError, TraceError, caller_location, located
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._quantisers.rows import WRITABLE, quantise
from einloom._storage.block_panels import first_unrepresented
from einloom._storage.block_table import FORMATS
from einloom._storage.dtypes import FLOAT32, FLOATS
from einloom._storage.encoding import Encoding
from einloom._storage.quantised_storage import QuantisedStorage
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.axes import axes_of
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.operands import dtype_error, shape_error, show, value_of


def quantize(w: Operand, format: str, axis: Axis | Sequence[Axis]) -> Tensor:
    """The weight in one of GGML's block formats, on the CPU: "q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "q5_0" or "q5_1".

    The blocks run along `axis`, which should be what products sum over; several axes count as one, in the order given.
    The result reports float32 and reads back dequantised. A product over `axis` rounds its other operand to 8 bits.
    """
    if not (isinstance(format, str) and format.lower() in WRITABLE):
        raise ArgumentError(f"quantize: the format must be one of {', '.join(WRITABLE)}, not {format!r}")
    format_, value = FORMATS[format.lower()], value_of(w)
    if value.scope is not None:
        message = f"quantize needs values, but {show(value, 'w')} is traced; quantise it first, and pass the result in"
        raise TraceError(located(message, caller_location()))
    if value.dtype not in FLOATS:
        raise dtype_error(f"quantize: {value.type} is not of floats; convert it with astype")
    array = value.stored().peek()
    if not array.size:
        raise shape_error(f"quantize: {show(value, 'w')} is empty")
    encoding = Encoding(format_, tuple(own for own in axes_of("quantize", value, axis) if array.shape[own] != 1))
    if (depth := encoding.depth(array.shape)) % format_.block:
        raise shape_error(
            f"quantize: {format_} needs a multiple of {format_.block} weights along axis={axis!r}, but "
            f"{show(value, 'w')} has {depth}; pad it, or use a format whose blocks fit"
        )
    rows = quantise(array.transpose(encoding.stored_order(array.ndim)).reshape(-1, depth), format_)
    if first_unrepresented(rows, format_) is not None:
        raise DataError(f"quantize: {show(value, 'w')} has weights that are not finite, or too large for {format_}")
    return Tensor(
        Value(TensorType(FLOAT32, array.shape, value.names), None, QuantisedStorage(rows, array.shape, encoding))
    )
