"""Launches of attention over pages, and the `Paged` struct that tells them where its operands lie; see paged.cuh."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from einloom._backends.cuda.kernels.attention import scoring_methods
from einloom._backends.cuda.kernels.launches import Frame, Work, launch
from einloom._backends.cuda.kernels.source import IN_MEMORY, IN_REGISTER, CudaModule, CudaSource
from einloom._compiler.lowering.attention_kernels import PagedAttentionKernel
from einloom._compiler.lowering.terms import Ref, Size
from einloom._errors import DeviceError
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE
from einloom._storage.dtypes import FLOAT32, HALVES

_THREADS, _RUN_WINDOW, _LONG_RUN, _PART, _OWN, _SLAB = 128, 64, 16, 128, 16, 128  # as in the .cuh files
_PACKET = 8  # elements in the widest load from a page
_MOST_MEMBERS = 8
_RESIDENT_BLOCKS = 4
_MOST_QUERY_BYTES = 8192  # in a block's shared memory
_ENOUGH_BLOCKS = 1024  # to fill a GPU without splitting the keys
_MOST_STORED_BYTES = 256 << 20
_NO_WINDOW = 1 << 62

# The libraries that each entry point needs.
_ALONE, _IN_RUNS = ("paged_parts",), ("paged_runs",)
_LIBRARIES = {
    "attend_alone": _ALONE,
    "store_parts": _ALONE,
    "fold_parts": _ALONE,
    "attend_in_runs": _IN_RUNS,
    "attend_in_tiles": (*_IN_RUNS, "tensor_cores", "paged_tiles"),
}


class _StoredParts(NamedTuple):
    """`[token, head, member, part, dim + 2]`"""

    memory: Ref
    most_parts: Size


def paged_attention_launches(kernel: PagedAttentionKernel, frame: Frame) -> list[Work]:
    if not frame.count([kernel.tokens, kernel.heads, kernel.group, kernel.dim]):
        return []
    if kernel.dim * kernel.dtype.itemsize > _MOST_QUERY_BYTES:
        most = _MOST_QUERY_BYTES // kernel.dtype.itemsize
        raise DeviceError(f"on CUDA the engine takes heads of up to {most:,} features, not {kernel.dim:,}")
    aligned = not any(frame.size(pages.offset) % _PACKET for pages in (kernel.keys, kernel.values))
    return _long_runs(kernel, frame, aligned) + _lone_tokens(kernel, frame, aligned)


def _long_runs(kernel: PagedAttentionKernel, frame: Frame, aligned: bool) -> list[Work]:
    tokens, heads = frame.sizes([kernel.tokens, kernel.heads])
    if tokens < _LONG_RUN:
        return []
    slabs = ceil_div(kernel.dim, _SLAB)
    fits_tiles = slabs <= 2 and kernel.dim % (16 if slabs == 1 else 64) == 0
    if kernel.keys.dtype in HALVES and kernel.dtype == FLOAT32 and aligned and fits_tiles:
        function, pieces = "attend_in_tiles", slabs
    else:
        function, pieces = "attend_in_runs", slabs * _RUN_WINDOW // _OWN
    blocks = ceil_div(tokens, _RUN_WINDOW) * heads * kernel.group * pieces
    return launch(_module(kernel, function, aligned, None, frame.general), blocks, _THREADS)


def _lone_tokens(kernel: PagedAttentionKernel, frame: Frame, aligned: bool) -> list[Work]:
    tokens, heads, columns = frame.sizes([kernel.tokens, kernel.heads, kernel.columns])
    rows = tokens * heads * kernel.group
    blocks = rows // _members(kernel)
    parts = ceil_div(columns * PAGE, _PART)
    if kernel.window is not None:
        parts = min(parts, ceil_div(kernel.window - 1, _PART) + 1)
    stored_bytes = rows * parts * (kernel.dim + 2) * kernel.dtype.itemsize
    if parts <= 1 or blocks >= _ENOUGH_BLOCKS or stored_bytes > _MOST_STORED_BYTES:
        return launch(_module(kernel, "attend_alone", aligned, None, frame.general), blocks, _THREADS)
    memory = frame.scratch(kernel.dtype, (tokens, heads, kernel.group, parts, kernel.dim + 2))
    stored = _StoredParts(memory, frame.number(parts))
    store, fold = (_module(kernel, name, aligned, stored, frame.general) for name in ("store_parts", "fold_parts"))
    return launch(store, blocks * parts, _THREADS) + launch(fold, rows, _THREADS)


def _members(kernel: PagedAttentionKernel) -> int:
    """How many heads of a group one block takes."""
    most = min(_MOST_MEMBERS, _MOST_QUERY_BYTES // (kernel.dim * kernel.dtype.itemsize))
    return max(count for count in range(1, most + 1) if kernel.group % count == 0)


@lru_cache(maxsize=256)
def _module(
    kernel: PagedAttentionKernel, function: str, aligned: bool, stored: _StoredParts | None, general: bool
) -> CudaModule:
    source = CudaSource(general, "attention", "paged", *_LIBRARIES[function])
    methods = [*_sizes(source, kernel), *_operands(source, kernel), *scoring_methods(kernel.scoring, kernel.dtype)]
    if stored is not None:
        place = source.pointer(stored.memory, ["token", "head", "member", "part"])
        methods += [
            f"i64 most_parts() const {{ return {source.size(stored.most_parts)}; }}",
            f"Real* stored_part(i64 token, i64 head, i64 member, i64 part) const {{ return {place}; }}",
        ]
    source.declarations += [
        "struct Paged {",
        f"typedef {IN_REGISTER[kernel.dtype]} Real;",
        f"typedef {IN_MEMORY[kernel.keys.dtype]} Stored;",
        f"static constexpr int GROUP = {kernel.group}, MEMBERS = {_members(kernel)}, DIM = {kernel.dim};",
        f"static constexpr bool ALIGNED = {int(aligned)};",
        "const Words& w;",
        *(f"INLINE {method}" for method in methods),
        "};",
    ]
    source.line(f"{function}(Paged{{w}});")
    return source.finish(_THREADS, _RESIDENT_BLOCKS if _LIBRARIES[function] is _ALONE else None)


def _sizes(source: CudaSource, kernel: PagedAttentionKernel) -> list[str]:
    has_pages = f"{source.size(kernel.pages)} > 0 && {source.size(kernel.sequences)} > 0"
    return [
        f"i64 tokens() const {{ return {source.size(kernel.tokens)}; }}",
        f"i64 heads() const {{ return {source.size(kernel.heads)}; }}",
        f"i64 columns() const {{ return {has_pages} ? {source.size(kernel.columns)} : 0; }}",
        f"i64 window() const {{ return {min(kernel.window or _NO_WINDOW, _NO_WINDOW)}ll; }}",
    ]


def _operands(source: CudaSource, kernel: PagedAttentionKernel) -> list[str]:
    """Indices are clamped, so that no data leads outside an operand."""

    def index(ref: Ref, position: list[str], extent: str) -> str:
        return f"clamped(*{source.pointer(ref, position)}, {extent})"

    def of_page(ref: Ref) -> str:
        return source.pointer(ref, ["page", "head"])

    row = ["token", "head", "member"]
    query = f"{{{source.pointer(kernel.q, row)}, {source.size(kernel.q.strides[-1])}}}"
    sink = "-INFINITE" if kernel.sinks is None else f"load({source.pointer(kernel.sinks, row[1:])})"
    owner = index(kernel.owners, ["token"], source.size(kernel.sequences))
    limit = index(kernel.limits, ["token"], "columns() * PAGE + 1")
    page = index(kernel.tables, ["owner", "column"], source.size(kernel.pages))
    return [
        f"i64 owner(i64 token) const {{ return {owner}; }}",
        f"i64 limit(i64 token) const {{ return {limit}; }}",
        f"i64 page(i64 owner, i64 column) const {{ return {page}; }}",
        f"Real sink(i64 head, i64 member) const {{ return {sink}; }}",
        f"Line<{IN_MEMORY[kernel.q.dtype]}> q(i64 token, i64 head, i64 member) const {{ return {query}; }}",
        f"const Stored* keys(i64 page, i64 head) const {{ return {of_page(kernel.keys)}; }}",
        f"const Stored* values(i64 page, i64 head) const {{ return {of_page(kernel.values)}; }}",
        f"Real* output(i64 token, i64 head, i64 member) const {{ return {source.pointer(kernel.output, row)}; }}",
    ]
