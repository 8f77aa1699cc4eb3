"""The least time that this machine could take for some work, from loops that do nothing else, on all threads."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

from einloom._backends.cpu.device import CPU
from einloom._backends.cpu.kernels.code import F32, I8, I32, I64, PTR, Code, Val, Variable, module_text
from einloom._backends.cpu.kernels.functions import fma
from einloom._backends.cpu.kernels.integer_dots import DotSum, IntegerDot
from einloom._backends.cpu.kernels.pairs import add_products
from einloom._backends.cpu.runtime.native import Library, compile_object
from einloom._backends.cpu.target import host_target
from einloom._storage.allocation import address_of, allocate_region
from einloom._storage.block_table import FORMATS

_CHAINS, _ROUNDS = 12, 5_000_000
_STREAMS = 4


def has_bfloat16() -> bool:
    return "avx512bf16" in host_target().present


def _best_seconds(
    write: Callable[[Code, Val, Val], None], addresses: list[int], count: int, by_processor_time: bool = False
) -> float:
    """`by_processor_time` leaves out any time that a thread waits for a core, which would make a peak too low."""
    code = Code(host_target(), "loop", [PTR, I64])
    write(code, *code.parameters)
    library = Library(compile_object(module_text([code]), code.target), ["loop"])
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.addresses[0])

    def in_one_thread(address: int) -> float:
        start = time.thread_time()
        loop(address, count)
        return time.thread_time() - start

    def in_all_threads() -> float:
        start = time.perf_counter()
        longest = max(threads.map(in_one_thread, addresses))
        return longest if by_processor_time else time.perf_counter() - start

    with ThreadPoolExecutor(len(addresses)) as threads:
        return min(in_all_threads() for _ in range(8))


def computing(operations: float, kind: str = "float32") -> float:
    """Seconds for this many multiplications and additions in "float32", "bfloat16" or "int8"."""
    size = host_target().vector_bytes
    if kind == "bfloat16" and not host_target().multiplies_bfloat16:
        kind = "float32"

    def write(code: Code, memory: Val, count: Val) -> None:
        words, dot = code.load(memory, I32, size // 4), IntegerDot(code.target, FORMATS["q8_0"])

        def add_bytes(total: Val) -> Val:
            running = DotSum(dot, total)
            running.add(words.viewed_as(I8), words.viewed_as(I8))
            return running.total()

        step = {
            "float32": lambda total: fma(words.viewed_as(F32), words.viewed_as(F32), total),
            "bfloat16": lambda total: add_products(total, words, words),
            "int8": add_bytes,
        }[kind]
        places = [code.offset(memory, I8, size * (chain + 1)) for chain in range(_CHAINS)]
        totals = [Variable(code.load(place, I32 if kind == "int8" else F32, size // 4)) for place in places]
        for _ in code.range(0, count):
            for total in totals:
                total.set(step(total.get()))
        for place, total in zip(places, totals):
            code.store(total.get(), place)

    memory = [ctypes.create_string_buffer(size * (_CHAINS + 1)) for _ in range(CPU.threads)]
    done = 2 * size / {"float32": 4, "bfloat16": 2, "int8": 1}[kind] * _CHAINS * _ROUNDS * len(memory)
    addresses = list(map(ctypes.addressof, memory))
    return operations / done * _best_seconds(write, addresses, _ROUNDS, by_processor_time=True)


def reading(nbytes: float) -> float:
    """Seconds to read this much memory, in one run or in several at once, whichever is quicker."""
    size, threads = host_target().vector_bytes, CPU.threads
    share = int(nbytes) // (threads * _STREAMS * size) * _STREAMS * size
    memory = allocate_region(share * threads, "the bandwidth test")
    memory[:] = 1

    def in_streams(streams: int) -> float:
        def write(code: Code, start: Val, length: Val) -> None:
            total = Variable(code.constant(0, I32, size // 4))
            for offset in code.range(0, length, size):
                loads = [code.load(code.offset(start, I8, offset + length * i), I32, size // 4) for i in range(streams)]
                total.set(reduce(lambda a, b: a | b, loads, total.get()))
            code.store(total.get(), start)

        return _best_seconds(write, [address_of(memory) + i * share for i in range(threads)], share // streams)

    return min(map(in_streams, (1, 2, _STREAMS)))
