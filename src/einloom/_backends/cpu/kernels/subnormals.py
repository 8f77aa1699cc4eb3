"""Arithmetic without subnormal numbers, each of which costs some x86 CPUs a hundred cycles."""

from __future__ import annotations

from collections.abc import Iterator

from einloom._backends.cpu.kernels.code import I32, Code

_FLUSH_RESULTS, _FLUSH_OPERANDS = 1 << 15, 1 << 6


def flushing_subnormals(code: Code) -> Iterator[None]:
    """They count as zeros in the functions that the body calls. LLVM may move the body's own arithmetic out of it."""
    if code.target.architecture != "x86_64":
        yield
        return
    usual, flushing = code.allocate(I32), code.allocate(I32)
    code.run("llvm.x86.sse.stmxcsr", [usual])
    code.store(code.load(usual, I32) | (_FLUSH_RESULTS | _FLUSH_OPERANDS), flushing)
    code.run("llvm.x86.sse.ldmxcsr", [flushing])
    yield
    code.run("llvm.x86.sse.ldmxcsr", [usual])
