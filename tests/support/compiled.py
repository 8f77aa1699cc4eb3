"""Compare compiled code with the reference interpreter, on arrays that expose a stray read."""

import ctypes
import mmap
import os

import ml_dtypes
import numpy as np

import einloom as el

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = ("bool", "int32", "int64", *FLOATS)


def _protect(address, size, readable, writeable=False):
    place = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if os.name == "nt":
        access = 4 if writeable else 2 if readable else 1
        assert not size or ctypes.windll.kernel32.VirtualProtect(*place, access, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*place, readable * mmap.PROT_READ | writeable * mmap.PROT_WRITE) == 0


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps) if np.dtype(dtype).name in FLOATS else 0.0


def whole_numbers(rng, *shape, dtype="float32"):
    """Small enough that sums of their products are exact, in whatever order they are added."""
    return rng.integers(-3, 4, shape).astype(dtype)


def fenced(array, at_end=True, writeable=False):
    """A copy that touches an inaccessible page, so that going past it faults, as does writing unless allowed."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    start = page + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = writeable
    _protect(memory.ctypes.data, memory.size, readable=False)
    _protect(memory.ctypes.data + page, size, readable=True, writeable=writeable)
    return copy


def borrowed(array, form):
    """The same values in one of the `FORMS` that a NumPy array can take."""
    if form in ("end", "start") or not array.ndim:
        return fenced(array, at_end=form != "start")
    if form == "fortran":
        return np.asfortranarray(array)
    if form == "reversed":
        return array[::-1].copy()[::-1]
    if form == "strided":
        return np.repeat(array, 2, -1)[..., ::2]
    if form == "unaligned":
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    return array.astype(array.dtype.newbyteorder()) if array.dtype.kind in "if" else array


FORMS = ("end", "start", "fortran", "reversed", "strided", "unaligned", "swapped")


def assert_close(got, wanted, tolerance=0.0, context=""):
    """One dtype and shape, NaN and infinity in the same places, and the rest within an absolute `tolerance`."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), context
    if got.dtype.name in FLOATS:
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), 0, tolerance, err_msg=context)
    else:
        np.testing.assert_array_equal(got, wanted, context)


def assert_same_bits(got, wanted, context=""):
    """Tells -0.0 from 0.0, but not one NaN from another."""
    assert_close(got, wanted, 0.0, context)
    got, wanted = np.asarray(got).astype(float), np.asarray(wanted).astype(float)
    np.testing.assert_array_equal(np.signbit(got) & (got == got), np.signbit(wanted) & (wanted == wanted), context)


class Checked:
    """A function that is compiled once, and compared with its eager self on each call."""

    def __init__(self, function, tolerance=0.0, **options):
        self._function, self._tolerance, self._compiled = function, tolerance, el.jit(function, **options)

    def __call__(self, *arguments):
        wanted = self._function(*el.tree.map(_as_tensor, arguments))
        got = self._compiled(*el.tree.map(_fenced_if_array, arguments))
        shapes = el.tree.map(np.shape, arguments)
        for number, pair in enumerate(zip(el.tree.flatten(got)[0], el.tree.flatten(wanted)[0], strict=True)):
            assert pair[0].names == pair[1].names
            assert_close(*pair, self._tolerance, f"result {number} for the shapes {shapes}")
        return got


def _as_tensor(x):
    return el.tensor(x) if isinstance(x, np.ndarray) else x


def _fenced_if_array(x):
    return fenced(x) if isinstance(x, np.ndarray) else x


def check(function, *arguments, tolerance=0.0):
    return Checked(function, tolerance)(*arguments)
