"""Matrix products: one cuBLAS call for a whole batch, then the epilogue if there is one.

cuBLAS cannot multiply float32 rows by 16-bit weights. With few rows, as in decoding, a kernel of our own reads the
weight as it is stored; with many, widening it first costs little beside the product.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from einloom._backends.cuda.kernels.launches import THREADS, Frame, Gemm, GemmOperand, Work, for_threads
from einloom._backends.cuda.kernels.loops import loop_launches
from einloom._backends.cuda.kernels.source import IN_REGISTER, CudaModule, CudaSource
from einloom._backends.cuda.kernels.terms import CudaEvaluation
from einloom._compiler.lowering.access import mergeable_runs
from einloom._compiler.lowering.kernels import Factors, LoopKernel, ProductKernel
from einloom._compiler.lowering.matmul import MatmulPlan
from einloom._compiler.lowering.terms import (
    Body,
    Converted,
    Load,
    ProductResult,
    Ref,
    Size,
    Store,
)
from einloom._errors import DeviceError
from einloom._storage.dtypes import FLOAT32, HALVES, DType

_FEW_ROWS = 4
_LARGEST_INT = 2**31 - 1


def product_launches(kernel: ProductKernel, frame: Frame) -> list[Work]:
    shape = (*kernel.batch, kernel.m, kernel.n)
    if not frame.count(shape):
        return []
    mixed = any(factors.left.dtype != factors.right.dtype for factors in kernel.products)
    if (mixed and frame.size(kernel.m) <= _FEW_ROWS) or not frame.count(factors.k for factors in kernel.products):
        return for_threads(_dots(kernel, frame.general), 32 * frame.count(shape))

    terms, stores = kernel.body
    if len(terms) == len(stores) == 1 and _leading(frame, stores[0].target, shape) is not None:
        return _multiply(frame, kernel, kernel.products[0], stores[0].target)
    results = [frame.scratch(kernel.dtype, frame.sizes(shape)) for _ in kernel.products]
    work = [item for pair in zip(kernel.products, results) for item in _multiply(frame, kernel, *pair)]
    loads = tuple(
        Load(term.dtype, results[term.product]) if isinstance(term, ProductResult) else term for term in terms
    )
    return work + loop_launches(LoopKernel(shape, (), False, Body(loads, stores)), frame)


def copy_launches(frame: Frame, source: Ref, target: Ref, shape: tuple[Size, ...]) -> list[Work]:
    terms = Load(source.dtype, source), Converted(target.dtype, 0)
    return loop_launches(LoopKernel(shape, (), False, Body(terms, (Store(1, target),))), frame)


def _multiply(frame: Frame, kernel: ProductKernel, factors: Factors, result: Ref) -> list[Work]:
    batch, refs = frame.sizes(kernel.batch), [factors.left, factors.right]
    shapes = [(*kernel.batch, kernel.m, factors.k), (*kernel.batch, factors.k, kernel.n)]
    # With 16-bit operands, an array of pointers would have to be aligned for the tensor cores.
    narrow = refs[0].dtype == refs[1].dtype in HALVES and kernel.dtype == FLOAT32
    narrow = narrow and _evenly_spaced(frame, batch, [*refs, result])
    dtype, work = refs[0].dtype if narrow else kernel.dtype, []
    for side, (ref, shape) in enumerate(zip(refs, shapes)):
        if ref.dtype != dtype or (_leading(frame, ref, shape) or _leading(frame, *_transposed(ref, shape))) is None:
            refs[side], copy = _dense_copy(frame, ref, shape, dtype)
            work += copy
    if narrow and not _evenly_spaced(frame, batch, [*refs, result]):
        return work + _multiply(frame, kernel, Factors(refs[0], refs[1], factors.k), result)

    m, k, n = frame.sizes([kernel.m, factors.k, kernel.n])
    even = _evenly_spaced(frame, batch, [*refs, result])
    shapes.append((*kernel.batch, kernel.m, kernel.n))
    left, right, product = (_operand(frame, ref, shape, even) for ref, shape in zip([*refs, result], shapes))
    # Row-major `left @ right` is, column by column, `right @ left`.
    gemm = Gemm(n, m, k, frame.count(kernel.batch), right, left, product)
    if (largest := max(m, n, k, gemm.entries, left.leading, right.leading, product.leading)) > _LARGEST_INT:
        raise DeviceError(f"cuBLAS takes sizes up to {_LARGEST_INT:,}, but [{m}, {k}] @ [{k}, {n}] needs {largest:,}")
    return [*work, gemm]


def _transposed(ref: Ref, shape: tuple[Size, ...]) -> tuple[Ref, tuple[Size, ...]]:
    return ref._replace(strides=(*ref.strides[:-2], *ref.strides[:-3:-1])), (*shape[:-2], *shape[:-3:-1])


def _leading(frame: Frame, ref: Ref, shape: tuple[Size, ...]) -> int | None:
    """The distance between rows, if they are contiguous and do not overlap."""
    (rows, columns), (down, across) = frame.sizes(shape[-2:]), frame.sizes(ref.strides[-2:])
    distance = down if rows > 1 else columns
    return distance if distance >= columns and (across == 1 or columns == 1) else None


def _evenly_spaced(frame: Frame, batch: list[int], refs: list[Ref]) -> bool:
    strides = [tuple(frame.sizes(ref.strides[:-2])) for ref in refs]
    backwards = any(stride < 0 for own in strides for stride in own)
    return not backwards and len(mergeable_runs(tuple(batch), strides, range(len(batch)))) <= 1


def _dense_copy(frame: Frame, ref: Ref, shape: tuple[Size, ...], dtype: DType) -> tuple[Ref, list[Work]]:
    """A broadcast operand is copied once, and a transposed one stays so."""
    if ref.strides[-2] == 1 and ref.strides[-1] != 1:
        copy, work = _dense_copy(frame, *_transposed(ref, shape), dtype)
        return _transposed(copy, shape)[0], work
    repeated = [stride == 0 for stride in ref.strides[:-2]] + [False, False]
    own = tuple(1 if once else size for once, size in zip(repeated, shape))
    copy = frame.scratch(dtype, frame.sizes(own))
    copy = copy._replace(strides=tuple(0 if once else stride for once, stride in zip(repeated, copy.strides)))
    return copy, copy_launches(frame, ref, copy, own)


def _operand(frame: Frame, ref: Ref, shape: tuple[Size, ...], even: bool) -> GemmOperand:
    sizes, strides, offset = frame.sizes(shape), frame.sizes(ref.strides), frame.size(ref.offset)
    reaches = [(size - 1) * stride for size, stride in zip(sizes, strides)]
    lowest, highest = offset + sum(min(r, 0) for r in reaches), offset + sum(max(r, 0) for r in reaches)
    if lowest < 0 or (highest + 1) * ref.dtype.itemsize > frame.nbytes(ref.base):
        raise DeviceError(
            f"a product would reach elements {lowest} to {highest}, outside its operand: a fault in einloom"
        )
    plain = _leading(frame, ref, shape)
    leading = plain or _leading(frame, *_transposed(ref, shape)) or 0
    step = next((stride for size, stride in zip(sizes[-3::-1], strides[-3::-1]) if size > 1), 0)
    plan = MatmulPlan(0, 0, 0, tuple(sizes[:-2]), tuple(strides[:-2]), ())
    offsets: Any = None if even else plan.offsets()[0]
    return GemmOperand(ref.base, ref.dtype, plain is None, leading, offset, step, offsets)


@lru_cache(maxsize=1024)
def _dots(kernel: ProductKernel, general: bool) -> CudaModule:
    """A warp for each element of the result."""
    source, real, shape = CudaSource(general), IN_REGISTER[kernel.dtype], (*kernel.batch, kernel.m, kernel.n)
    with source.loop("thread_number() / 32", source.product(shape), "thread_count() / 32") as element:
        *entry, row, column = position = source.position(element, shape)
        sums = []
        for left, right, depth, *_ in kernel.products:
            total = source.define(real, "0")
            with source.loop("threadIdx.x % 32", source.size(depth), "32") as k:
                a, b = source.pointer(left, [*entry, row, k]), source.pointer(right, [*entry, k, column])
                source.line(f"{total} += ({real})load({a}) * ({real})load({b});")
            sums.append(source.define(real, f"across_warp({total}, Sum())"))
        known = {term: sums[number] for term, number in kernel.body.products().items()}
        with source.block("if (threadIdx.x % 32 == 0)"):
            CudaEvaluation(source, kernel.body, position, known).store(kernel.body.stores)
    return source.finish(THREADS)
