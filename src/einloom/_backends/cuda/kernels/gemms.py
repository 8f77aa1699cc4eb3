"""Products through cuBLAS: one call for a whole batch, then the epilogue if there is one.

cuBLAS takes neither blocks nor two different dtypes. Such an operand is first written out as floats, a bounded tile at
a time. Those are exact: 16 bits would hold neither a quantised weight nor a rounded row.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from einloom._backends.cuda.kernels.blocks import float_launches
from einloom._backends.cuda.kernels.launches import Frame, Gemm, GemmOperand, Work
from einloom._backends.cuda.kernels.loops import loop_launches
from einloom._compiler.lowering.access import mergeable_runs
from einloom._compiler.lowering.kernels import Factors, LoopKernel, ProductKernel
from einloom._compiler.lowering.matmul import MatmulPlan
from einloom._compiler.lowering.terms import Body, Converted, Load, ProductResult, Ref, Size, Store
from einloom._errors import DeviceError
from einloom._storage.dtypes import FLOAT32, HALVES, DType

_LARGEST_INT = 2**31 - 1
_TILE_BYTES = 32 << 20  # so that cuBLAS finds a tile in the cache of a large GPU
_TILE_UNIT = 256  # lines; cuBLAS would be slow with fewer, and a tile never cuts a block

_Sizes = tuple[Size, ...]


def gemm_launches(kernel: ProductKernel, frame: Frame) -> list[Work]:
    shape, (terms, stores) = (*kernel.batch, kernel.m, kernel.n), kernel.body
    work: list[Work] = []

    @cache
    def as_floats(rounded: Ref, k: Size) -> Ref:
        """Products with the same rows share them."""
        rows, own = _scratch_like(frame, rounded, (*kernel.batch, kernel.m, k), FLOAT32)
        work.extend(float_launches(frame, rounded, rows, own))
        return rows

    products = [own._replace(left=as_floats(own.left, own.k)) if kernel.in_integers else own for own in kernel.products]
    if len(terms) == len(stores) == 1 and _leading(frame, stores[0].target, shape) is not None:
        return work + _in_tiles(frame, kernel, products[0], stores[0].target)
    results = [frame.scratch(kernel.dtype, frame.sizes(shape)) for _ in products]
    for factors, result in zip(products, results):
        with frame.passing_scratch():
            work += _in_tiles(frame, kernel, factors, result)
    loads = tuple(
        Load(term.dtype, results[term.product]) if isinstance(term, ProductResult) else term for term in terms
    )
    return work + loop_launches(LoopKernel(shape, (), False, Body(loads, stores)), frame)


def copy_launches(frame: Frame, source: Ref, target: Ref, shape: _Sizes) -> list[Work]:
    if source.blocks:
        return float_launches(frame, source, target, shape)
    terms = Load(source.dtype, source), Converted(target.dtype, 0)
    return loop_launches(LoopKernel(shape, (), False, Body(terms, (Store(1, target),))), frame)


def _in_tiles(frame: Frame, kernel: ProductKernel, factors: Factors, result: Ref) -> list[Work]:
    """Cuts the columns if the right operand must be converted, or the rows if only the left one must."""
    left, right, k, *_ = factors
    cuts_columns = right.blocks is not None or right.dtype != kernel.dtype
    is_native = left.dtype == right.dtype and not right.blocks
    converted, axis, lines = (right, -1, frame.size(kernel.n)) if cuts_columns else (left, -2, frame.size(kernel.m))
    matrices = frame.count(size for size, stride in zip(kernel.batch, converted.strides) if stride != 0)
    unit_bytes = _TILE_UNIT * matrices * frame.size(k) * kernel.dtype.itemsize
    step = _TILE_UNIT * max(_TILE_BYTES // unit_bytes, 1)
    if is_native or lines <= step:
        return _multiply(frame, kernel, factors, result)

    def from_line(ref: Ref, first: int) -> Ref:
        return ref._replace(offset=frame.number(frame.size(ref.offset) + first * frame.size(ref.strides[axis])))

    work: list[Work] = []
    for first in range(0, lines, step):
        length, part = frame.number(min(step, lines - first)), from_line(converted, first)
        tile = kernel._replace(n=length) if cuts_columns else kernel._replace(m=length)
        own = Factors(left, part, k) if cuts_columns else Factors(part, right, k)
        with frame.passing_scratch():
            work += _multiply(frame, tile, own, from_line(result, first))
    return work


def _multiply(frame: Frame, kernel: ProductKernel, factors: Factors, result: Ref) -> list[Work]:
    batch, refs = frame.sizes(kernel.batch), [factors.left, factors.right]
    shapes = [(*kernel.batch, kernel.m, factors.k), (*kernel.batch, factors.k, kernel.n)]
    # With 16-bit operands, an array of pointers would have to be aligned for the tensor cores.
    are_halves = factors.left.dtype == factors.right.dtype and factors.left.dtype in HALVES
    narrow = are_halves and kernel.dtype == FLOAT32 and _evenly_spaced(frame, batch, [*refs, result])
    dtype, work = refs[0].dtype if narrow else kernel.dtype, []
    for side, (ref, shape) in enumerate(zip(refs, shapes)):
        leading = _leading(frame, ref, shape) or _leading(frame, *_transposed(ref, shape))
        if ref.blocks or ref.dtype != dtype or leading is None:
            refs[side], copy = _dense_copy(frame, ref, shape, dtype)
            work += copy
    even = _evenly_spaced(frame, batch, [*refs, result])
    if narrow and not even:
        return work + _multiply(frame, kernel, Factors(refs[0], refs[1], factors.k), result)

    m, k, n = frame.sizes([kernel.m, factors.k, kernel.n])
    shapes.append((*kernel.batch, kernel.m, kernel.n))
    left, right, product = (_operand(frame, ref, shape, even) for ref, shape in zip([*refs, result], shapes))
    # Row-major `left @ right` is, column by column, `right @ left`.
    gemm = Gemm(n, m, k, frame.count(kernel.batch), right, left, product)
    if (largest := max(m, n, k, gemm.entries, left.leading, right.leading, product.leading)) > _LARGEST_INT:
        raise DeviceError(f"cuBLAS takes sizes up to {_LARGEST_INT:,}, but [{m}, {k}] @ [{k}, {n}] needs {largest:,}")
    return [*work, gemm]


def transposed(ref: Ref) -> Ref:
    return ref._replace(strides=(*ref.strides[:-2], *ref.strides[:-3:-1]))


def _transposed(ref: Ref, shape: _Sizes) -> tuple[Ref, _Sizes]:
    return transposed(ref), (*shape[:-2], *shape[:-3:-1])


def _leading(frame: Frame, ref: Ref, shape: _Sizes) -> int | None:
    """The distance between rows, if they are contiguous and do not overlap."""
    (rows, columns), (down, across) = frame.sizes(shape[-2:]), frame.sizes(ref.strides[-2:])
    distance = down if rows > 1 else columns
    return distance if distance >= columns and (across == 1 or columns == 1) else None


def _evenly_spaced(frame: Frame, batch: list[int], refs: list[Ref]) -> bool:
    strides = [tuple(frame.sizes(ref.strides[:-2])) for ref in refs]
    backwards = any(stride < 0 for own in strides for stride in own)
    return not backwards and len(mergeable_runs(tuple(batch), strides, range(len(batch)))) <= 1


def _dense_copy(frame: Frame, ref: Ref, shape: _Sizes, dtype: DType) -> tuple[Ref, list[Work]]:
    """A transposed operand stays so."""
    if ref.strides[-2] == 1 and ref.strides[-1] != 1:
        copy, work = _dense_copy(frame, *_transposed(ref, shape), dtype)
        return transposed(copy), work
    copy, own = _scratch_like(frame, ref, shape, dtype)
    return copy, copy_launches(frame, ref, copy, own)


def _scratch_like(frame: Frame, ref: Ref, shape: _Sizes, dtype: DType) -> tuple[Ref, _Sizes]:
    """Memory for an operand's matrices, in which one that is broadcast lies only once, and the shape to fill."""
    repeated = [stride == 0 for stride in ref.strides[:-2]] + [False, False]
    own = tuple(1 if once else size for once, size in zip(repeated, shape))
    copy = frame.scratch(dtype, frame.sizes(own))
    return copy._replace(strides=tuple(0 if once else stride for once, stride in zip(repeated, copy.strides))), own


def _operand(frame: Frame, ref: Ref, shape: _Sizes, even: bool) -> GemmOperand:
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
