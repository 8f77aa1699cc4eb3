"""A device with a memory of its own, such as a GPU. Its back end supplies that memory and compiles sections."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from einloom._backends.accelerator_program import AcceleratorProgram
from einloom._backends.cpu.device import CPU
from einloom._backends.device import Device, Runnable
from einloom._backends.residency import Resident
from einloom._backends.section_compiler import SectionCompiler
from einloom._control.recompute import Call
from einloom._control.scan import Scan
from einloom._ir.builder import build, emit, result_types
from einloom._ir.extents import Symbol, upper_bound
from einloom._ir.graph import Graph
from einloom._ir.primitive import KeepsBlocks, Primitive
from einloom._ir.types import TensorType, select_axes
from einloom._ir.value import Value, types_of
from einloom._ops.shapes import Reshape, broadcast
from einloom._storage.dtypes import DType
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import Source, Storage

_EAGER_PROGRAMS = 512

_AxisNumbers = tuple[int, ...]


class Accelerator(Device, SectionCompiler):
    def __init__(self) -> None:
        super().__init__()
        self._eager_program = lru_cache(_EAGER_PROGRAMS)(self._compile_one_step)

    @abstractmethod
    def take_in(self, producer: Any) -> Resident:
        """A copy of another library's array on this device, through DLPack."""

    def lend(self, storage: Resident, **options: Any) -> Any:
        """A DLPack capsule for the memory itself, or None to hand over a copy on the host."""
        return None

    def compile(self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int] = ()) -> Runnable:
        return AcceleratorProgram(self, graph, symbols, donated)

    def place(self, storage: Storage, dtype: DType, lazily: bool = False) -> Storage:
        return self.resident(storage, dtype, lazily)

    def buffer_sizes(self) -> list[int]:
        return list(self.live.copy().values())

    def export(self, storage: Storage, **options: Any) -> Any:
        if isinstance(storage, Resident) and (capsule := self.lend(storage, **options)) is not None:
            return capsule
        if options.get("copy") is False:
            raise BufferError(f"a tensor on {self.name} reaches the host only as a copy")
        return CPU.export(storage, **options)

    def run_eagerly(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        """An operation outside any trace, with an operand that lies here, is a program of one step."""
        if isinstance(primitive, Call):  # its body is traced anew each time, so its program would never be used again
            return primitive.decompose(*operands)
        types = tuple(types_of(operands))
        if isinstance(primitive, KeepsBlocks) and (views := _views(primitive, operands[0])):
            return views
        sources, varying = zip(*map(_compact, operands))
        # A loop's body is traced anew too, and keeping its program would keep the tensors that it closes over.
        program_of = self._compile_one_step if isinstance(primitive, Scan) else self._eager_program
        call = program_of(primitive, types, varying).prepare(sources, ())
        call.run()
        storages = [result.storage for result in call.results]
        return [Value(type_, None, storage) for type_, storage in zip(result_types(primitive, types), storages)]

    def _compile_one_step(
        self, primitive: Primitive, types: tuple[TensorType, ...], varying: tuple[_AxisNumbers, ...]
    ) -> AcceleratorProgram:
        def step(*values: Value) -> Sequence[Value]:
            whole = [broadcast(x, type_.shape, axes, type_.names) for x, type_, axes in zip(values, types, varying)]
            return emit(primitive, *whole)

        return AcceleratorProgram(self, build(step, map(select_axes, types, varying)), (), once=True)


def _views(primitive: KeepsBlocks, operand: Value) -> list[Value] | None:
    """The results, if they need no kernel: those that stay in blocks, and a reshape of anything else."""
    types, storage = result_types(primitive, [operand.type]), operand.stored()
    if isinstance(storage, InBlocks):
        if not any(type_._encoding for type_ in types):
            return None
        return [Value(type_, None, view) for type_, view in zip(types, primitive.view_blocks(storage, types))]
    if isinstance(primitive, Reshape) and isinstance(whole := storage.share(), Resident):
        return [Value(types[0], None, whole.with_shape(tuple(map(upper_bound, types[0].shape))))]
    return None


def _compact(operand: Value) -> tuple[Source, _AxisNumbers]:
    """A host operand without the axes along which it is only repeated, and the axes that are left."""
    storage = operand.stored()
    if not storage.on_host or storage.encoding or 0 in operand.shape:
        return storage, tuple(range(operand.rank))
    array = storage.peek()
    varying = tuple(axis for axis, stride in enumerate(array.strides) if stride)
    return array[(*[slice(None) if stride else 0 for stride in array.strides], ...)], varying


def allows_tf32() -> bool:
    """Whether float32 products may round their operands to TF32's 11 bits."""
    return os.environ.get("EINLOOM_TF32") == "1"
