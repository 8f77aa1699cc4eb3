"""An Apple GPU, through MLX. Elsewhere MLX runs on whatever it was built for, such as the CPU."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from einloom._backends.accelerator import Accelerator, allows_tf32
from einloom._backends.mlx import packing
from einloom._backends.mlx.arrays import DTYPES, Lazy, from_numpy, to_numpy
from einloom._backends.mlx.fused import for_mlx
from einloom._backends.mlx.threads import call_mlx
from einloom._backends.mlx.translation import Translation
from einloom._backends.residency import Allocation, Resident
from einloom._backends.section_compiler import Outcome, Runner
from einloom._control.custom import CustomOp
from einloom._control.scan import Scan
from einloom._counters import counters
from einloom._errors import DeviceError, DTypeError
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value
from einloom._ops.elementwise import CheckIndex
from einloom._ops.indexing import Fold, Scatter
from einloom._ops.mpi import MpiCall
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import BFLOAT16, BYTE, FLOAT64, INT64, UINT32, UINT64, Array, DType
from einloom._storage.encoding import Encoding, Encodings

_SHAPES_KEPT = 32
_PARTICULARS = ("device_name", "architecture", "memory_size", "total_memory")
_OLDEST_VERSION = (0, 32, 5)  # as in the extra


class MlxDevice(Accelerator):
    name = "mlx"
    _fuses = True
    lacking = frozenset({FLOAT64})

    def __init__(self) -> None:
        super().__init__()
        if tuple(map(int, re.findall(r"\d+", mx.__version__)[:3])) < _OLDEST_VERSION:
            oldest = ".".join(map(str, _OLDEST_VERSION))
            raise DeviceError(f"MLX {mx.__version__} is unsafe in threads; upgrade it to {oldest}, as in the mlx extra")
        os.environ.setdefault("MLX_ENABLE_TF32", str(int(allows_tf32())))  # MLX's own default is on

    def describe(self) -> dict[str, str]:
        return {"mlx": f"MLX {mx.__version__} on the {mx.default_device().type.name.upper()}"}

    def particulars(self) -> dict[str, str]:
        info = call_mlx(mx.device_info)
        facts = self.describe() | {f"MLX {key}": str(info[key]) for key in _PARTICULARS if key in info}
        return facts if _is_on_gpu() else facts | {"MLX fusion": "in few checks, since each kernel needs g++"}

    @contextmanager
    def sparing_the_compiler(self) -> Iterator[None]:
        """On the CPU, `mx.compile` runs g++ for half a second for each kernel."""
        self._fuses = _is_on_gpu()
        try:
            yield
        finally:
            self._fuses = True

    def holding(self, array: Lazy, counted: bool = True) -> Allocation:
        return Allocation(self, array if array.size else None, array.nbytes, counted)

    def upload(self, array: Array, *, into: Allocation | None = None, counted: bool = True) -> Allocation:
        if not array.size:
            return Allocation(self, None, 0)
        return self.holding(call_mlx(lambda: _evaluated(from_numpy(array))), counted)

    def download(self, allocation: Allocation, dtype: DType, shape: tuple[int, ...]) -> Array:
        computes = dtype == BFLOAT16  # MLX must view that as integers first
        return call_mlx(lambda: to_numpy(allocation.handle, dtype), computes).reshape(shape)

    def holds(self, format_: BlockFormat) -> bool:
        return True

    def upload_blocks(
        self, rows: Array, format_: BlockFormat, *, into: Allocation | None = None, counted: bool = True
    ) -> Allocation:
        parts = packing.to_mlx(rows, format_)
        arrays = call_mlx(lambda: _evaluated(list(map(from_numpy, parts))))
        return Allocation(self, arrays if rows.size else None, sum(part.nbytes for part in parts), counted)

    def download_blocks(self, allocation: Allocation, format_: BlockFormat, outputs: int, depth: int) -> Array:
        words, *_, other_bytes = allocation.handle
        parts = call_mlx(lambda: (to_numpy(words, UINT32), to_numpy(other_bytes, BYTE)), computes=False)
        return packing.to_rows(*parts, format_)

    def copy(self, allocation: Allocation) -> Allocation:
        return Allocation(self, allocation.handle, allocation.nbytes)  # MLX's arrays never change

    def release(self, handle: Any) -> None:
        """MLX frees an array with its last reference."""

    def optimise(self, graph: Graph) -> Graph:
        return for_mlx(graph)

    def runs(self, operation: Operation) -> bool:
        if isinstance(operation.primitive, Fold):
            return False  # MLX does not say what its atomic maximum and minimum make of NaN
        if isinstance(operation.primitive, Scatter):
            return operation.results[0].dtype not in (INT64, UINT64)  # Metal has no 64-bit atomics
        return not isinstance(operation.primitive, CustomOp | MpiCall | Scan)

    def compile_section(
        self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], once: bool, encodings: Encodings
    ) -> _MlxSection:
        return _MlxSection(self, graph, symbols, encodings, fuses=self._fuses and not once)

    def take_in(self, producer: Any) -> Resident:
        if isinstance(producer, mx.array):
            mx.eval(producer)  # which only the thread that made it can do
        array = call_mlx(lambda: _evaluated(mx.from_dlpack(producer, copy=True)))
        dtype = next((ours for ours, theirs in DTYPES.items() if theirs == array.dtype), None)
        if dtype is None:
            raise DTypeError(f"dtype {array.dtype} is not supported; convert to one of {', '.join(map(str, DTYPES))}")
        return Resident(self, dtype, tuple(array.shape), self.holding(array))


def _is_on_gpu() -> bool:
    return bool(mx.default_device().type == mx.gpu)


def _evaluated(array: Lazy) -> Lazy:
    mx.eval(array)
    return array


class _MlxSection:
    def __init__(
        self, device: MlxDevice, graph: Graph, symbols: Sequence[Symbol], encodings: Encodings, fuses: bool
    ) -> None:
        # Constants are arguments too, or mx.compile would print the scalars among them into its kernels.
        constants = {value: device.constant(value) for value in graph.constants()}
        sources = dict(zip(graph.inputs, encodings))
        sources |= {value: device.held_encoding(value.stored().encoding) for value in constants}
        self._runners = lru_cache(_SHAPES_KEPT)(
            partial(_MlxRunner, device, graph, sources, [*constants.values()], symbols, fuses)
        )

    def runner(self, extents: tuple[int, ...]) -> Runner:
        return self._runners(extents)

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        return 0  # MLX plans its own memory


class _MlxRunner:
    def __init__(
        self,
        device: MlxDevice,
        graph: Graph,
        sources: dict[Value, Encoding | None],
        constants: Sequence[Allocation],
        symbols: Sequence[Symbol],
        fuses: bool,
        extents: tuple[int, ...],
    ) -> None:
        checks: list[CheckIndex] = []
        self._device, self._constants, self._checks = device, constants, checks
        self._encodings, binding = list(sources.values()), dict(zip(symbols, extents))

        def function(*arrays: Lazy) -> list[Lazy]:
            translation = Translation(binding)
            outputs = translation.run(graph, sources, arrays)
            checks[:] = translation.checks
            # Otherwise a slice would keep all of its source alive, and a broadcast would not be the size that it seems.
            return [*map(mx.contiguous, outputs), *([mx.stack(translation.findings)] if checks else [])]

        self._function = mx.compile(function) if fuses else function

    def __call__(self, inputs: Sequence[Allocation], spare: Collection[int]) -> Outcome:
        return call_mlx(lambda: self._run(inputs, spare))

    def _run(self, inputs: Sequence[Allocation], spare: Collection[int]) -> Outcome:
        outputs = list(self._function(*self._arguments(inputs)))
        for position in spare:
            inputs[position].free()  # which lets MLX update it in place
        mx.eval(outputs)
        findings = outputs.pop().tolist() if self._checks else []
        counters.native_calls += 1
        failed = (
            check.error(index, check.low, check.high) for check, (bad, index) in zip(self._checks, findings) if bad
        )
        return Outcome([self._device.holding(output) for output in outputs], next(failed, None))

    def _arguments(self, inputs: Sequence[Allocation]) -> list[Any]:
        return [
            packing.read_by_kernels(own.handle, encoding.format) if encoding else own.handle
            for own, encoding in zip([*inputs, *self._constants], self._encodings)
            if own.nbytes
        ]
