"""Element-wise kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet_kernels.ir.dtypes import COMPLEX, INTEGERS, NUMPY, Array, compute_dtype

_ERF_KNOTS_PER_UNIT = 256
_ERF_SATURATES_AT = 6


def cast(x: Array, *, dtype: str) -> Array:
    if x.dtype.kind == "c" and dtype not in (*COMPLEX, "bool"):
        x = x.real
    if x.dtype.kind != "f" or dtype not in INTEGERS:
        return x.astype(compute_dtype(dtype), copy=False)
    limits = np.iinfo(dtype)
    low, high = x <= float(limits.min), x >= float(limits.max + 1)
    result = np.where(low | high | np.isnan(x), 0, x).astype(NUMPY[dtype])
    result[low], result[high] = limits.min, limits.max
    return result


def divide(x: Array, y: Array) -> Array:
    """Integers divide as in C, toward zero, except that dividing by 0 gives 0."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def power(x: Array, y: Array) -> Array:
    if x.dtype.kind != "i":
        return np.power(x, y)
    # A negative power of an integer is a fraction, which truncates to 0 unless |x| is 1.
    magnitude = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, magnitude)


def rectify(x: Array, ceiling: Array) -> Array:
    return np.clip(x, 0, ceiling)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@functools.cache
def _erf_series() -> Array:
    """Taylor coefficients of erf around evenly spaced knots, lowest order first."""
    knots = np.arange(_ERF_SATURATES_AT * _ERF_KNOTS_PER_UNIT + 1) / _ERF_KNOTS_PER_UNIT
    slope = 2 / math.sqrt(math.pi) * np.exp(-(knots**2))
    rows = [np.array([math.erf(knot) for knot in knots])]
    for n in range(6):
        hermite = np.polynomial.Hermite.basis(n)(knots)
        rows.append((-1) ** n * hermite * slope / math.factorial(n + 1))
    return np.array(rows)


def erf(x: Array) -> Array:
    """NumPy has no erf, and SciPy is not a dependency."""
    series = _erf_series()[: 7 if x.dtype == np.float64 else 4].astype(x.dtype)
    magnitude = np.minimum(np.abs(x), _ERF_SATURATES_AT)
    knot = np.rint(np.fmax(magnitude, 0) * _ERF_KNOTS_PER_UNIT)
    distance, index = magnitude - knot / _ERF_KNOTS_PER_UNIT, knot.astype(np.intp)
    total = series[-1][index]
    for coefficients in series[-2::-1]:
        total = total * distance + coefficients[index]
    return np.copysign(total, x)


def normal_cdf(x: Array) -> Array:
    return 0.5 * erf(x * math.sqrt(0.5)) + 0.5


_AS_IN_NUMPY = (
    *("add", "subtract", "multiply", "fmod", "negative", "abs", "maximum", "minimum"),
    *("equal", "not_equal", "less", "less_equal", "where"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
    *("exp", "expm1", "log", "log1p", "sqrt", "floor", "ceil", "round"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan"),
    *("arctan2", "conjugate", "imag"),
)
KERNELS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{kernel.__name__: kernel for kernel in (cast, divide, power, rectify)},
    **{kernel.__name__: kernel for kernel in (sigmoid, erf, normal_cdf)},
}
