"""From LLVM IR to an object file, and from an object file to addresses that can be called."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from einloom._backends.cpu.target import Target
from einloom._errors import DeviceError
from einloom._forking import RenewedLock, await_before_fork

_LIBRARIES_PER_LINKER = 64

_lock = RenewedLock()
_library_numbers = itertools.count()
# llvmlite holds this for each call into LLVM, also from a finaliser. LLVM's own state is whole only between calls.
await_before_fork(llvm.ffi.lib._lock._lock)


def llvm_version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # For the older linker this gives ELF objects with absolute addresses, whose sections may lie anywhere.
    reloc, model = ("static", "jitdefault") if target.is_windows else ("pic", "small")
    cpu = target.llvm_cpu
    return llvm.Target.from_triple(target.triple).create_target_machine(cpu, target.features, 3, reloc, model)


def compile_object(text: str, target: Target) -> bytes:
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(target)
        module.data_layout = str(machine.target_data)
        module.verify()  # LLVM would abort the process on a malformed module, where this raises
        # The generators vectorise and unroll for themselves.
        with llvm.create_pipeline_tuning_options(speed_level=2) as options:
            options.loop_vectorization = options.slp_vectorization = False
            options.loop_unrolling = options.loop_interleaving = False
            with llvm.create_pass_builder(machine, options) as builder:
                passes = builder.getModulePassManager()
                passes.run(module, builder)
                # Its own `close` frees nothing in llvmlite 0.50, which would lose 90 kB for each kernel.
                llvm.newpassmanagers.NewPassManager._dispose(passes)
                passes.detach()
        return bytes(machine.emit_object(module))


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """Each lasts as long as its libraries. One for all would keep 8 kB of every library that it has unloaded."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants separately, and aborts if they land over 2 GiB apart.
    # Windows has no other, so its code takes absolute addresses.
    return llvm.create_lljit_compiler(use_jit_link=os.name != "nt", suppress_errors=True)


class Library:
    """Machine code in this process, which is unloaded when the object goes."""

    def __init__(self, object_file: bytes, names: Sequence[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
        for name in names:
            builder.export_symbol(name)
        try:
            with _lock:
                number = next(_library_numbers)
                self._linker = _linker(number // _LIBRARIES_PER_LINKER)
                self._tracker = builder.link(self._linker, f"einloom{number}")
        except RuntimeError as error:  # such as a C library function that the process lacks
            raise DeviceError(f"cannot load a kernel on this system: {error}") from None
        self.addresses: list[int] = [self._tracker[name] for name in names]
