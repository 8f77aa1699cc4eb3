"""The array API standard's elementwise functions against array-api-strict, for every back end."""

import inspect

import array_api_strict as strict
import ml_dtypes
import numpy as np
from array_api_strict import _elementwise_functions

import einloom as el
from tests.support.compiled import FLOATS, assert_same_bits, eps
from tests.support.integers import edges

STANDARD = [
    name
    for name in strict.__all__
    if getattr(getattr(strict, name), "__module__", "") == _elementwise_functions.__name__
]
_INEXACT = "acos acosh asin asinh atan atan2 atanh cos cosh exp expm1 hypot log log10 log1p log2 logaddexp"
_INEXACT += " pow sin sinh tan tanh"
_OPEN_SIGN = "maximum", "minimum", "clip"  # the standard lets either zero be the larger


def special_values(dtype):
    if dtype not in FLOATS:
        return np.array([False, True]) if dtype == "bool" else edges(dtype)
    limits = ml_dtypes.finfo(dtype)
    whole = 1 / float(limits.eps)
    sizes = [0, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 9, whole / 2 + 0.5, whole + 1, float(limits.max), np.inf, np.nan]
    sizes += [float(limits.smallest_subnormal), float(limits.smallest_normal)]
    return np.array([*sizes, *np.negative(sizes)]).astype(dtype)


def _arity(name):
    return 2 if name == "clip" else len(inspect.signature(getattr(strict, name)).parameters)


def _takes_counts(name, dtype):
    """The standard has no answer if its second operand is negative."""
    return name.endswith("shift") or (name == "pow" and dtype not in FLOATS)


def _wanted(name, dtype, operands):
    """None if the standard does not define it for the dtype. The 16-bit floats, which it lacks, go through float32."""
    is_half = dtype in ("float16", "bfloat16")
    with np.errstate(all="ignore"):
        if is_half and name == "nextafter":
            return np.where(operands[0] == operands[1], operands[1], np.nextafter(*operands))
        try:
            result = getattr(strict, name)(*[strict.asarray(x.astype("float32") if is_half else x) for x in operands])
        except TypeError:
            return None
        result = np.from_dlpack(result)
        return result.astype(dtype) if is_half and result.dtype != bool else result


def check_special_values(dtype, transform, device=None):
    values = special_values(dtype)
    a, b = np.repeat(values, len(values)), np.tile(values, len(values))
    counts = np.where(np.signbit(b), np.zeros_like(b), b)

    def operands(name, a, b, counts):
        return (a, counts if _takes_counts(name, dtype) else b)[: _arity(name)]

    wanted = {name: _wanted(name, dtype, operands(name, a, b, counts)) for name in STANDARD}
    defined = [name for name in STANDARD if wanted[name] is not None]
    assert len(defined) >= 10
    compute = transform(lambda *given: [getattr(el, name)(*operands(name, *given)) for name in defined])
    for name, result in zip(defined, compute(*[el.tensor(x, "case", device=device) for x in (a, b, counts)])):
        assert (result.names, result.dtype) == (("case",), wanted[name].dtype), name
        got, exact = result.numpy(), wanted[name]
        if dtype in FLOATS and name in _INEXACT.split():
            with np.errstate(all="ignore"):
                error, size = np.abs(got.astype(float) - exact.astype(float)), np.abs(exact.astype(float))
                if name == "logaddexp":  # a sum, which may cancel
                    size = np.maximum(size, np.minimum(np.abs(np.maximum(a, b).astype(float)), 1))
            unit = np.maximum(eps(dtype) * size, float(ml_dtypes.finfo(dtype).smallest_subnormal))
            got = np.where(np.isfinite(exact) & (exact != 0) & (error <= 4 * unit), exact, got)
        elif name in _OPEN_SIGN:
            got = np.where(got == exact, exact, got)
        assert_same_bits(got, exact, name)
