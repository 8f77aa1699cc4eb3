"""An Apple GPU, through MLX. Elsewhere MLX runs on whatever it was built for, such as the CPU."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from einloom._backends.accelerator import Accelerator, allows_tf32
from einloom._backends.mlx.elementwise import DTYPES, Lazy, from_numpy, to_numpy
from einloom._backends.mlx.fused import for_mlx
from einloom._backends.mlx.translation import Translation
from einloom._backends.residency import Allocation, Resident
from einloom._backends.sections import Outcome, Runner
from einloom._control.custom import CustomOp
from einloom._control.scan import Scan
from einloom._counters import counters
from einloom._errors import DeviceError, DTypeError
from einloom._forking import RenewedLock
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value
from einloom._ops.elementwise import CheckIndex
from einloom._ops.indexing import Fold, Scatter
from einloom._ops.mpi import MpiCall
from einloom._storage.dtypes import BFLOAT16, FLOAT64, INT64, UINT64, Array, DType
from einloom._storage.encoding import Encodings

_SHAPES_KEPT = 32
_lock = RenewedLock()
_process = os.getpid()


@contextmanager
def _using_mlx(computes: bool = True) -> Iterator[None]:
    if computes and os.getpid() != _process:  # it would wait for ever for a thread that the child lacks
        raise DeviceError("MLX does not survive a fork; start worker processes with the spawn method")
    try:
        with _lock:
            yield
    except (RuntimeError, ValueError, OverflowError, MemoryError) as error:
        raise DeviceError(f"MLX failed: {error}") from error


class MlxDevice(Accelerator):
    name = "mlx"
    lacking = frozenset({FLOAT64})

    def __init__(self) -> None:
        super().__init__()
        os.environ.setdefault("MLX_ENABLE_TF32", str(int(allows_tf32())))  # MLX's own default is on

    def describe(self) -> dict[str, str]:
        return {"mlx": f"MLX {mx.__version__} on the {mx.default_device().type.name.upper()}"}

    def holding(self, array: Lazy, counted: bool = True) -> Allocation:
        return Allocation(self, array if array.size else None, array.nbytes, counted)

    def upload(self, array: Array, *, into: Allocation | None = None, counted: bool = True) -> Allocation:
        if not array.size:
            return Allocation(self, None, 0)
        with _using_mlx():
            mx.eval(uploaded := from_numpy(array))
        return self.holding(uploaded, counted)

    def download(self, allocation: Allocation, dtype: DType, shape: tuple[int, ...]) -> Array:
        with _using_mlx(computes=dtype == BFLOAT16):  # MLX must view that as integers first
            return to_numpy(allocation.handle, dtype).reshape(shape)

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
        return _MlxSection(self, graph, symbols, fuses=not once)

    def take_in(self, producer: Any) -> Resident:
        with _using_mlx():
            mx.eval(array := mx.from_dlpack(producer, copy=True))
        dtype = next((ours for ours, theirs in DTYPES.items() if theirs == array.dtype), None)
        if dtype is None:
            raise DTypeError(f"dtype {array.dtype} is not supported; convert to one of {', '.join(map(str, DTYPES))}")
        return Resident(self, dtype, tuple(array.shape), self.holding(array))


class _MlxSection:
    def __init__(self, device: MlxDevice, graph: Graph, symbols: Sequence[Symbol], fuses: bool) -> None:
        constants = {value: device.constant(value) for value in graph.constants()}
        self._runners = lru_cache(_SHAPES_KEPT)(partial(_MlxRunner, device, graph, constants, symbols, fuses))

    def runner(self, extents: tuple[int, ...]) -> Runner:
        return self._runners(extents)

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        return 0  # MLX plans its own memory


class _MlxRunner:
    def __init__(
        self,
        device: MlxDevice,
        graph: Graph,
        constants: dict[Value, Allocation],
        symbols: Sequence[Symbol],
        fuses: bool,
        extents: tuple[int, ...],
    ) -> None:
        checks: list[CheckIndex] = []
        self._device, self._constants, self._checks = device, list(constants.values()), checks
        # Constants are arguments too, or mx.compile would print the scalars among them into its kernels.
        values, binding = [*graph.inputs, *constants], dict(zip(symbols, extents))

        def function(*arrays: Lazy) -> list[Lazy]:
            translation = Translation(binding)
            outputs = translation.run(graph, values, arrays)
            checks[:] = translation.checks
            # Otherwise a slice would keep all of its source alive, and a broadcast would not be the size that it seems.
            return [*map(mx.contiguous, outputs), *([mx.stack(translation.findings)] if checks else [])]

        self._function = mx.compile(function) if fuses else function

    def __call__(self, inputs: Sequence[Allocation], spare: Collection[int]) -> Outcome:
        with _using_mlx():
            outputs = list(self._function(*[own.handle for own in (*inputs, *self._constants) if own.nbytes]))
            for position in spare:
                inputs[position].free()  # which lets MLX update it in place
            mx.eval(outputs)
            findings = outputs.pop().tolist() if self._checks else []
        counters.native_calls += 1
        failed = (
            check.error(index, check.low, check.high) for check, (bad, index) in zip(self._checks, findings) if bad
        )
        return Outcome([self._device.holding(output) for output in outputs], next(failed, None))
