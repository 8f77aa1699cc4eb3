"""Launches of recurrences.cuh, and the `Slots` struct that tells it where a kernel's operands lie."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from einloom._backends.cuda.kernels.launches import THREADS, WARP, Frame, Work, for_threads
from einloom._backends.cuda.kernels.source import IN_REGISTER, CudaModule, CudaSource
from einloom._compiler.lowering.recurrence_kernels import DeltaRuleKernel, RecurrenceKernel, ShortConvKernel
from einloom._compiler.lowering.terms import Ref, Size
from einloom._integers import ceil_div
from einloom._ir.extents import upper_bound
from einloom._ops.recurrence import stored_columns

_FEWEST_SHARERS = 4  # the eight columns that this leaves a warp fill a sector of memory
_ROWS_IN_REGISTERS = 32


def short_conv_launches(kernel: ShortConvKernel, frame: Frame) -> list[Work]:
    return for_threads(_short_conv(kernel, frame.general), frame.count([kernel.tokens, kernel.channels]))


def delta_rule_launches(kernel: DeltaRuleKernel, frame: Frame) -> list[Work]:
    dim, value_dim = frame.sizes([kernel.dim, kernel.value_dim])
    sharers = _FEWEST_SHARERS
    while sharers < WARP and sharers * _ROWS_IN_REGISTERS < dim:
        sharers *= 2
    panel_width = upper_bound(stored_columns(value_dim)) if isinstance(kernel.value_dim, int) else value_dim
    warps = frame.count([kernel.tokens, *kernel.heads]) * ceil_div(value_dim, WARP // sharers)
    return for_threads(_delta_rule(kernel, dim, sharers, panel_width, frame.general), WARP * warps)


@lru_cache(maxsize=64)
def _short_conv(kernel: ShortConvKernel, general: bool) -> CudaModule:
    source = CudaSource(general, "recurrences")
    output = source.pointer(kernel.output, ["token", "channel"])
    members = [
        f"static constexpr int TAPS = {kernel.taps};",
        _size(source, "channels", [kernel.channels]),
        _element(source, "weight", kernel.weight, ["tap", "channel"]),
        _element(source, "x", kernel.x, ["token", "channel"]),
        f"INLINE Real* output(i64 token, i64 channel) const {{ return {output}; }}",
    ]
    return _finished(source, kernel, "convolve_in_slots", members)


@lru_cache(maxsize=64)
def _delta_rule(kernel: DeltaRuleKernel, dim: int, sharers: int, panel_width: int, general: bool) -> CudaModule:
    source = CudaSource(general, "recurrences")
    per_head, per_feature = ["token", "head"], ["token", "head", "feature"]
    head = source.unravel("head", kernel.heads)
    members = [
        f"static constexpr int DIM = {dim}, SHARERS = {sharers};",
        _size(source, "heads", kernel.heads),
        _size(source, "value_dim", [kernel.value_dim]),
        _size(source, "panel_width", [panel_width]),
    ]
    for name, operand in kernel.operands._asdict().items():
        parameters = per_head if name in ("log_decay", "beta") else per_feature
        members.append(_element(source, name, operand, parameters, ["token", *head, *parameters[2:]]))
    output = source.pointer(kernel.output, ["token", *head, "feature"])
    members.append(f"INLINE Real* output(i64 token, i64 head, i64 feature) const {{ return {output}; }}")
    return _finished(source, kernel, "delta_rule_in_slots", members)


def _size(source: CudaSource, name: str, factors: Sequence[Size]) -> str:
    return f"INLINE i64 {name}() const {{ return {source.product(factors)}; }}"


def _element(source: CudaSource, name: str, ref: Ref, parameters: list[str], position: list[str] | None = None) -> str:
    declared = ", ".join(f"i64 {parameter}" for parameter in parameters)
    return f"INLINE Real {name}({declared}) const {{ return load({source.pointer(ref, position or parameters)}); }}"


def _finished(source: CudaSource, kernel: RecurrenceKernel, function: str, members: list[str]) -> CudaModule:
    slots = kernel.in_slots
    assert slots is not None

    def route(name: str, indices: Ref) -> str:
        """Negative for no slot. It is kept inside the store, whatever the data."""
        index = f"op_minimum(*{source.pointer(indices, ['token'])}, {source.size(slots.slots)} - 1)"
        return f"INLINE i64 {name}(i64 token) const {{ return {index}; }}"

    source.declarations += [
        "struct Slots {",
        f"typedef {IN_REGISTER[kernel.output.dtype]} Real;",
        "const Words& w;",
        _size(source, "tokens", [kernel.tokens]),
        route("load_slot", slots.loads),
        route("save_slot", slots.saves),
        f"INLINE Real* slot(i64 number) const {{ return {source.pointer(slots.store, ['number'])}; }}",
        *members,
        "};",
    ]
    source.line(f"{function}(Slots{{w}});")
    return source.finish(THREADS)
