"""The kernels around products with quantised weights: rounding rows, dequantising, and rearranging blocks."""

from __future__ import annotations

from functools import cache, lru_cache

from einloom._backends.cuda.kernels.block_arrays import declaration
from einloom._backends.cuda.kernels.launches import THREADS, Frame, Work, for_threads
from einloom._backends.cuda.kernels.source import CudaModule, CudaSource
from einloom._compiler.lowering.kernels import DequantiseKernel, RoundingKernel
from einloom._compiler.lowering.terms import Argument, Indexed, Ref, Size
from einloom._ops.block_rounding import RUN

_PER_THREAD = 4  # values


def block_count(frame: Frame, ref: Ref) -> int:
    """In all of the tensor that `ref` reads, if that is quantised."""
    return frame.nbytes(ref.base) // ref.dtype.itemsize // ref.blocks.format.block if ref.blocks else 0


def blocks_object(source: CudaSource, ref: Ref, count: int) -> str:
    """An expression for the `Blocks` that `ref` reads."""
    assert ref.blocks is not None
    if (declared := declaration(ref.blocks.format)) not in source.declarations:
        source.declarations.append(declared)
    return f"Blocks<{ref.blocks.format.name}>{{(const u8*){source.size(ref.base)}, {source.size(count)}}}"


def is_in_packets(frame: Frame, ref: Ref, axis: int, length: int) -> bool:
    """Whether `length` neighbours along `axis`, from any multiple of that on, can be one aligned access."""
    strides = frame.sizes(ref.strides)
    return strides.pop(axis) == 1 and all(step % length == 0 for step in (frame.size(ref.offset), *strides))


def rounding_launches(kernel: RoundingKernel, frame: Frame) -> list[Work]:
    module = _rounding(kernel, is_in_packets(frame, kernel.source, -1, _PER_THREAD), frame.general)
    return for_threads(module, frame.count(kernel.rows) * kernel.depth // _PER_THREAD)


@lru_cache(maxsize=1024)
def _rounding(kernel: RoundingKernel, in_packets: bool, general: bool) -> CudaModule:
    source, grid = CudaSource(general, "operands", "blocks"), (*kernel.rows, kernel.depth // RUN)
    runs, lanes = source.define("i64", source.product(grid)), RUN // _PER_THREAD
    # A warp goes round as a whole, since its lanes exchange their peaks.
    with source.loop("thread_number() / 32 * 32", f"{runs} * {lanes}", "thread_count()") as first:
        number = source.define("i64", f"({first} + threadIdx.x % 32) / {lanes}")
        *row, run = source.position(source.define("i64", f"op_minimum({number}, {runs} - 1)"), grid)
        start = source.define("i64", f"{run} * RUN + threadIdx.x % {lanes} * {_PER_THREAD}")
        if in_packets:
            packet = source.define("auto", f"read_packet<4>({source.pointer(kernel.source, [*row, start])})")
            places = [f"{packet}.at + {i}" for i in range(_PER_THREAD)]
        else:
            places = [source.pointer(kernel.source, [*row, f"({start} + {i})"]) for i in range(_PER_THREAD)]
        values = ", ".join(f"load({place})" for place in places)
        record = f"(RoundedRun*){source.pointer(kernel.target, row)} + {run}"
        source.line(f"round_run({{{{{values}}}}}, {number} < {runs} ? {record} : nullptr);")
    return source.finish(THREADS)


def dequantise_launches(kernel: DequantiseKernel, frame: Frame) -> list[Work]:
    return float_launches(frame, kernel.source, kernel.target, (*kernel.rows, kernel.depth), kernel.indexed)


def float_launches(
    frame: Frame, coded: Ref, target: Ref, shape: tuple[Size, ...], indexed: Indexed | None = None
) -> list[Work]:
    """Writes the values of a quantised weight, or else of rounded rows, whose runs are along the last axis, densely."""
    length = frame.size(shape[-1]) // _PER_THREAD
    grid = (*shape[:-1], length if isinstance(shape[-1], int) else frame.number(length))
    module = _floats(coded, block_count(frame, coded), indexed, target, grid, frame.general)
    return for_threads(module, frame.count(grid))


@lru_cache(maxsize=1024)
def _floats(
    coded: Ref, count: int, indexed: Indexed | None, target: Ref, grid: tuple[Size, ...], general: bool
) -> CudaModule:
    source = CudaSource(general, "operands", "blocks")
    with source.loop("thread_number()", source.product(grid), "thread_count()") as number:
        *row, packet = source.position(number, grid)
        first = source.define("i64", f"{packet} * {_PER_THREAD}")
        if coded.blocks is None:
            values = source.define("auto", f"four_rounded({source.pointer(coded, row)}, {first})")
        else:
            start = f"{source.size(coded.offset)} + {source.dot(row, coded.strides)}"
            if indexed is not None:
                index = f"load({source.pointer(indexed.indices, row)})"
                start += f" + clamped({index}, {source.size(indexed.extent)}) * {source.size(indexed.stride)}"
            values = source.define("auto", f"{blocks_object(source, coded, count)}.four({start} + {first})")
        source.line(f"*(Packet<float, 4>*){source.pointer(target, [*row, first])} = {values};")
    return source.finish(THREADS)


@cache
def moving_module() -> CudaModule:
    """Its words are a `BlockRange` to read, one to write, the address of `moves`, a block's bytes, and all bytes."""
    source = CudaSource(False, "operands", "blocks")
    words = [source.size(Argument(number)) for number in range(9)]
    ranges = ", ".join(f"{{(u8*){start}, {count}, {first}}}" for start, count, first in (words[:3], words[3:6]))
    table, block_bytes, nbytes = words[6:]
    with source.loop("thread_number()", nbytes, "thread_count()") as number:
        source.line(f"move_byte({ranges}, (const BitPlace*){table}, {block_bytes}, {number});")
    return source.finish(THREADS)
