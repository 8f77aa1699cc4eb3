"""Steps that call back into Python, such as custom operations. To the scheduler they are kernels like any other."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einloom._compiler.lowering.access import Access
from einloom._compiler.lowering.nodes import InTurn
from einloom._compiler.lowering.steps import HostCall
from einloom._ir.builder import bind_parameters, eagerly
from einloom._ir.extents import Binding, evaluate
from einloom._ops.transfers import COMPILED_CALL, Transfer
from einloom._storage.dtypes import Array

HOST_FAILURE = -1  # in the error record

_KernelFunction = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)


def _view(access: Access, address: int, binding: Binding) -> Array:
    size, itemsize = evaluate(access.buffer.nbytes, binding), access.dtype.itemsize
    shape = [evaluate(extent, binding) for extent in access.shape]
    if 0 in shape:
        return np.empty(shape, access.dtype)
    strides = [evaluate(stride, binding) * itemsize for stride in access.strides]
    memory: Any = (ctypes.c_char * size).from_address(address)
    return np.ndarray(shape, access.dtype, memory, evaluate(access.offset, binding) * itemsize, strides)


def transfer_of(work: object) -> Transfer | None:
    if isinstance(work, HostCall) and isinstance(work.primitive, InTurn):
        return work.primitive.effect if isinstance(work.primitive.effect, Transfer) else None
    return None


class HostCalls:
    """Runs are told apart by the address of their frame."""

    def __init__(self) -> None:
        self._callbacks: list[Any] = []
        self._bindings: dict[int, Binding] = {}
        self._failures: dict[int, BaseException] = {}
        self.has_transfers = False

    def __len__(self) -> int:
        return len(self._callbacks)

    def add(self, call: HostCall, words: Sequence[int]) -> int:
        transfer = transfer_of(call)
        kernel = self._reference(call, words) if transfer is None else self._transfer(transfer, call, words)
        self._callbacks.append(_KernelFunction(kernel))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value or 0

    def _reference(self, call: HostCall, words: Sequence[int]) -> Callable[..., None]:
        bindings, failures = self._bindings, self._failures

        def kernel(frame_address: int, *_: object) -> None:
            frame = ctypes.cast(frame_address, ctypes.POINTER(ctypes.c_int64))
            try:
                accesses, binding = zip((*call.operands, *call.results), words), bindings[frame_address]
                primitive = bind_parameters(call.primitive, binding)
                views = [_view(access, frame[word], binding) for access, word in accesses]
                # Copies, since the function may keep or change them, and the arena is about to be reused.
                with eagerly(), np.errstate(all="ignore"):
                    results = primitive.reference(*[view.copy() for view in views[: len(call.operands)]])
                for view, result in zip(views[len(call.operands) :], results):
                    view[...] = result
            except BaseException as error:
                failures[frame_address], frame[0] = error, HOST_FAILURE

        return kernel

    def _transfer(self, transfer: Transfer, call: HostCall, words: Sequence[int]) -> Callable[..., None]:
        """It works in the program's own memory, and is called even after a failure."""
        bindings, failures = self._bindings, self._failures
        buffers = list(zip(call.operands, words))[1:]  # after the token
        self.has_transfers = True

        def kernel(frame_address: int, *_: object) -> None:
            frame = ctypes.cast(frame_address, ctypes.POINTER(ctypes.c_int64))
            try:
                if frame[0]:
                    COMPILED_CALL.note_failure()
                COMPILED_CALL.run(transfer, [_view(x, frame[word], bindings[frame_address]) for x, word in buffers])
            except BaseException as error:
                if not frame[0]:
                    failures[frame_address], frame[0] = error, HOST_FAILURE

        return kernel

    def bind(self, frame_address: int, binding: Binding) -> None:
        self._bindings[frame_address] = binding

    def take_failure(self, frame_address: int) -> BaseException:
        return self._failures.pop(frame_address)
