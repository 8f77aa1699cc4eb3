"""cuBLAS's functions, under nvmath's names. Matrices are stored column by column."""

import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from nvmath import CudaDataType
from nvmath.bindings.cublas import ComputeType, Operation

from tests.support.cuda_emulator.kernels import require

_DTYPES = {
    CudaDataType.CUDA_R_16F: np.dtype(np.float16),
    CudaDataType.CUDA_R_16BF: np.dtype(ml_dtypes.bfloat16),
    CudaDataType.CUDA_R_32F: np.dtype(np.float32),
    CudaDataType.CUDA_R_64F: np.dtype(np.float64),
}
# From the table of cublasGemmEx: the compute type, that of A and B, and that of C.
_SUPPORTED = {
    *((ComputeType.COMPUTE_32F, narrow, "float32") for narrow in ("float16", "bfloat16", "float32")),
    (ComputeType.COMPUTE_32F_FAST_TF32, "float32", "float32"),
    (ComputeType.COMPUTE_64F, "float64", "float64"),
}


class Blas:
    def __init__(self, driver):
        self._driver, self._handles = driver, []

    def create(self):
        self._driver.forbid_during_capture("cublasCreate")
        self._handles.append(SimpleNamespace(stream=0, workspace=None))
        return len(self._handles)

    def get_property(self, kind):
        return (13, 1, 0)[kind]  # the major version, the minor one and the patch level

    def set_stream(self, handle, stream):
        self._handles[handle - 1] = SimpleNamespace(stream=stream, workspace=None)

    def set_workspace(self, handle, address, size):
        require(address % 256 == 0, "a misaligned workspace")
        self._handles[handle - 1].workspace = address, size

    def gemm_ex(self, handle, transa, transb, m, n, k, alpha, a, atype, lda, b, btype, ldb, beta, c, ctype, ldc, *how):
        operands = a, atype, lda, 0, b, btype, ldb, 0, beta, c, ctype, ldc, 0
        self.gemm_strided_batched_ex(handle, transa, transb, m, n, k, alpha, *operands, 1, *how)

    def gemm_strided_batched_ex(self, handle, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        require(min(a[3], b[3], c[3]) >= 0, "a negative stride")

        def addresses(heap, operand):
            return [operand[0] + i * operand[3] * _DTYPES[operand[1]].itemsize for i in range(count)]

        self._multiply(handle, (transa, transb), (m, n, k, count), (alpha, beta), (a, b, c), compute, addresses)

    def gemm_batched_ex(self, handle, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10:]

        def addresses(heap, operand):
            found = heap.view(operand[0], 8 * count).view(np.int64).tolist()
            tensor_cores = _DTYPES[a[1]].itemsize == 2 or compute == ComputeType.COMPUTE_32F_FAST_TF32
            require(not tensor_cores or all(address % 16 == 0 for address in found), "a misaligned pointer")
            return found

        self._multiply(handle, (transa, transb), (m, n, k, count), (alpha, beta), (a, b, c), compute, addresses)

    def _multiply(self, handle, operations, sizes, scalars, operands, compute, addresses):
        state, heap = self._handles[handle - 1], self._driver.heaps[self._driver.gpu]
        (m, n, k, _), dtypes = sizes, [_DTYPES[operand[1]] for operand in operands]
        if state.workspace is None:
            self._driver.forbid_during_capture("allocating a workspace")
        require(all(0 < size < 2**31 for size in sizes), f"the sizes {sizes}")
        require(
            dtypes[0] == dtypes[1] and (compute, dtypes[0].name, dtypes[2].name) in _SUPPORTED, f"the types {dtypes}"
        )
        transposed = [operation == Operation.T for operation in (*operations, Operation.N)]
        shapes = [shape[::-1] if flipped else shape for shape, flipped in zip([(m, k), (k, n), (m, n)], transposed)]
        require(all(rows <= operand[2] < 2**31 for (rows, _), operand in zip(shapes, operands)), "a leading dimension")
        alpha, beta = (np.frombuffer(ctypes.string_at(at, dtypes[2].itemsize), dtypes[2])[0] for at in scalars)

        def matrix(side, address):
            (rows, columns), leading, size = shapes[side], operands[side][2], dtypes[side].itemsize
            require(address % size == 0, "a misaligned matrix")
            memory = heap.view(address, ((columns - 1) * leading + rows) * size)
            stored = np.ndarray((rows, columns), dtypes[side], memory, 0, (size, leading * size))
            return stored.T if transposed[side] else stored

        def factor(x):
            wide = x.astype(dtypes[2])
            return (wide.view(np.int32) & -(1 << 13)).view(np.float32) if compute.name.endswith("TF32") else wide

        def work():
            if state.workspace:
                heap.view(state.workspace[0], 1)
            for entry in zip(*(addresses(heap, operand) for operand in operands)):
                a, b, c = map(matrix, range(3), entry)
                require(not np.shares_memory(c, a) and not np.shares_memory(c, b), "C overlaps an operand")
                with np.errstate(all="ignore"):
                    c[...] = alpha * (factor(a) @ factor(b)) + (beta * c if beta else 0)

        self._driver.stream(state.stream).enqueue(work)
