"""An operation outside any trace, with a resident operand: a program of one step."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._backends.accelerator_program import DeviceProgram
from einloom._backends.residency import Device, Resident
from einloom._control.recompute import Call
from einloom._ir.builder import build, emit, result_types
from einloom._ir.extents import upper_bound
from einloom._ir.graph import Value, types_of
from einloom._ir.primitive import Primitive
from einloom._ir.types import TensorType, select_axes
from einloom._ops.shapes import Reshape, broadcast
from einloom._storage.storage import Source

Axes = tuple[int, ...]


def run_eagerly(device: Device, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
    if isinstance(primitive, Call):  # its body is traced anew each time, so a program for it would never be used again
        return primitive.decompose(*operands)
    types = tuple(types_of(operands))
    if isinstance(primitive, Reshape) and isinstance(whole := operands[0].stored().share(), Resident):
        (type_,) = result_types(primitive, types)
        return [Value(type_, None, whole.reshaped(tuple(map(upper_bound, type_.shape))))]
    sources, varying = zip(*map(_compact, operands))
    call = device.eager_program(primitive, types, varying).prepare(sources, ())
    call.run()
    return [Value(type_, None, result.storage) for type_, result in zip(result_types(primitive, types), call.results)]


def eager_program(
    device: Device, primitive: Primitive, types: tuple[TensorType, ...], varying: tuple[Axes, ...]
) -> DeviceProgram:
    def step(*values: Value) -> Sequence[Value]:
        return emit(primitive, *[broadcast(x, t.shape, axes, t.names) for x, t, axes in zip(values, types, varying)])

    return DeviceProgram(device, build(step, map(select_axes, types, varying)), (), once=True)


def _compact(operand: Value) -> tuple[Source, Axes]:
    """A host operand without the axes along which it is only repeated, and the axes that are left."""
    storage = operand.stored()
    if storage.device is not None or 0 in operand.shape:
        return storage, tuple(range(operand.rank))
    array = storage.peek()
    varying = tuple(axis for axis, stride in enumerate(array.strides) if stride)
    return array[(*[slice(None) if stride else 0 for stride in array.strides], ...)], varying
