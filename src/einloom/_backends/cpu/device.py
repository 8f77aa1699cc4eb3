"""The CPU as a device. Its memory is the host's, so tensors need no moving to it and NumPy runs eager operations."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from einloom._backends import disk_cache, dlpack
from einloom._backends.cpu.cores import MOST_THREADS, default_threads
from einloom._backends.cpu.pages import expecting_to_pack
from einloom._backends.device import Device, Runnable
from einloom._errors import ArgumentError
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._storage.dtypes import DType
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import HOST_MEMORY, Source, Storage

if TYPE_CHECKING:
    from einloom._backends.cpu.target import Target

_INTEGER_DOTS = {"vnni": "vpdpbusd", "pairs": "vpmaddubsw", "sdot": "sdot", None: "no dot instruction"}


class CpuDevice(Device):
    """LLVM is slow to load, and neither eager code nor an accelerator needs it, so methods import it when they do."""

    name = HOST_MEMORY.name

    def __init__(self) -> None:
        self._chosen_threads: int | None = None

    @property
    def threads(self) -> int:
        """How many a program gets that is compiled now. It keeps them."""
        return self._chosen_threads or default_threads()

    @contextmanager
    def using_threads(self, count: int) -> Iterator[None]:
        """For the whole process, in place of the default."""
        if not 1 <= count <= MOST_THREADS:
            raise ArgumentError(f"the number of threads must be from 1 to {MOST_THREADS}, not {count}")
        before, self._chosen_threads = self._chosen_threads, count
        try:
            yield
        finally:
            self._chosen_threads = before

    def compile(self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int] = ()) -> Runnable:
        from einloom._backends.cpu.runtime.program import CpuProgram

        return CpuProgram(graph, symbols, donated, self.threads)

    def compiling_for(self, arguments: Sequence[Source]) -> AbstractContextManager[None]:
        return expecting_to_pack(arguments)

    def place(self, storage: Storage, dtype: DType, lazily: bool = False) -> Storage:
        if isinstance(storage, InBlocks):
            return storage.fetched()
        return storage if storage.on_host else Storage(storage.read())

    def buffer_sizes(self) -> list[int]:
        # Counted when asked, so that making and dropping tensors pays nothing for it.
        by_address: dict[int, int] = {}
        for storage in gc.get_objects():
            if issubclass(type(storage), Storage) and storage.backing().size:
                low, high = np.lib.array_utils.byte_bounds(storage.backing())
                by_address[low] = max(by_address.get(low, 0), high - low)
        return list(by_address.values())

    def export(self, storage: Storage, **options: Any) -> Any:
        """Consumers that predate DLPack 1.0 cannot be told that memory is read-only, so they get a copy."""
        array = storage.view().view()
        array.flags.writeable = False
        return dlpack.export(array if options.get("max_version") else array.copy(), **options)

    def describe(self) -> dict[str, str]:
        return self.particulars() | self.versions() | {"cache folder": str(disk_cache.cache_folder())}

    def particulars(self) -> dict[str, str]:
        from einloom._backends.cpu.target import host_target

        target = host_target()
        return {
            "CPU": f"{target.cpu} ({target.architecture})",
            "features": " ".join(target.present) or "none beyond the architecture's own",
            "vectors": f"{target.registers} registers of {8 * target.vector_bytes} bits",
            "integer products": _INTEGER_DOTS[target.integer_dot] + (", smmla" if target.multiplies_byte_quads else ""),
            "bfloat16 products": _bfloat16_instructions(target),
            "threads": str(self.threads),
        }

    def versions(self) -> dict[str, str]:
        from einloom._backends.cpu.runtime.native import llvm_version

        return {"LLVM": llvm_version()}


def _bfloat16_instructions(target: Target) -> str:
    if not target.multiplies_bfloat16:
        return "widened to float32"
    if target.architecture == "x86_64":
        return "vdpbf16ps"
    return "bfdot, bfmmla" if target.multiplies_bfloat16_quads else "bfdot"


CPU = CpuDevice()
