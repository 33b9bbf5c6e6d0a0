"""Ops that make tensors."""

import math
from typing import Any

import numpy as np

import rabbet
from keras_rabbet.src.base.conversion import (
    canonical,
    convert_to_tensor,
    floating,
    or_floatx,
    to_result_type,
)
from rabbet import Tensor
from rabbet.core.errors import shape_error
from rabbet.numerics import special
from rabbet.ops import matrices
from rabbet.ops.reductions import positions_along
from rabbet_kernels.ir.dtypes import COMPLEX, INTEGERS


def array(x: Any, dtype: Any = None) -> Tensor:
    return convert_to_tensor(x, dtype)


def copy(x: Any) -> Tensor:
    return canonical(x)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return rabbet.full(shape, fill_value, or_floatx(dtype))


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, 1, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    x = canonical(x)
    return full(x.shape, fill_value, dtype or x.dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 1, dtype)


empty, empty_like = zeros, zeros_like


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    dtype = dtype or to_result_type(*(x for x in (start, stop, step) if x is not None))[0].dtype
    return rabbet.arange(start, stop, 1 if step is None else step, or_floatx(dtype))


def _ends(start: Any, stop: Any) -> tuple[Tensor, Tensor, str]:
    """The ends of a range in 64 bits, so that its points are rounded once, and their dtype."""
    dtype = to_result_type(start, stop, inexact=True)[0].dtype
    wide = "complex128" if dtype in COMPLEX else "float64"
    return convert_to_tensor(start, wide), convert_to_tensor(stop, wide), dtype


def _pinned(points: Tensor, start: Tensor, stop: Tensor, endpoint: bool) -> Tensor:
    """`points` with exactly these ends along the first axis."""
    places = positions_along(points.shape, 0)
    points = rabbet.where(places == len(points) - 1, stop, points) if endpoint else points
    return rabbet.where(places == 0, start, points)


def _evenly(start: Tensor, stop: Tensor, num: int, endpoint: bool) -> tuple[Tensor, Tensor]:
    """The points along a new first axis, and their step. A whole step gives whole numbers."""
    if (count := int(num)) < 0:
        raise ValueError(f"The number of points must be from 0 up, not {count}.")
    gaps = count - bool(endpoint)
    step = (stop - start) / (gaps if gaps > 0 else math.nan)
    offsets = positions_along((count, *step.shape), 0) * (step if gaps > 0 else stop - start)
    return _pinned(start + offsets, start, stop, endpoint), step


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop, own = _ends(start, stop)
    points, step = _evenly(start, stop, num, endpoint)
    dtype = or_floatx(dtype or own)
    points = rabbet.floor(points) if dtype in INTEGERS else points
    points = rabbet.moveaxis(points.astype(dtype), 0, axis)
    return (points, step.astype(own)) if retstep else points


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    start, stop, own = _ends(start, stop)
    exponents = rabbet.moveaxis(_evenly(start, stop, num, endpoint)[0], 0, axis)
    return convert_to_tensor(convert_to_tensor(base, exponents.dtype) ** exponents, dtype or own)


def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Tensor:
    """Keras declares floats, whatever `dtype` asks for."""
    dtype = floating(convert_to_tensor(start, dtype)).dtype
    start, stop, _ = _ends(start, stop)
    sign = rabbet.sign(start)
    exponents, _ = _evenly(rabbet.log(start / sign), rabbet.log(stop / sign), num, endpoint)
    points = _pinned(sign * rabbet.exp(exponents), start, stop, endpoint)
    return rabbet.moveaxis(points.astype(dtype), 0, axis)


def _window_length(op: str, x: Any) -> int:
    return int(convert_to_tensor(x).values_for(op))


def bartlett(x: Any) -> Tensor:
    return convert_to_tensor(np.bartlett(_window_length("bartlett", x)), or_floatx(None))


def kaiser(x: Any, beta: Any) -> Tensor:
    length, beta = _window_length("kaiser", x), convert_to_tensor(beta, "float64")
    heights = np.sqrt(1 - np.linspace(-1, 1, length) ** 2) if length != 1 else np.ones(1)
    return (special.i0(beta * heights) / special.i0(beta)).astype(or_floatx(None))


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    x = canonical(x)
    if x.ndim != 1:
        raise shape_error("vander", f"shape {x.shape} is not that of a vector.")
    powers = rabbet.arange(len(x) if N is None else N)[:: 1 if increasing else -1]
    return x[:, None] ** powers.astype("int32" if x.dtype == "bool" else x.dtype)


def _diagonal_offsets(rows: int, columns: int | None) -> Tensor:
    return matrices.diagonal_offsets(rows, rows if columns is None else columns)


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    return (_diagonal_offsets(N, M) == k).astype(or_floatx(dtype))


def identity(n: int, dtype: Any = None) -> Tensor:
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    return (_diagonal_offsets(N, M) <= k).astype(or_floatx(dtype))


def tril(x: Any, k: int = 0) -> Tensor:
    return matrices.tril(canonical(x), k)


def triu(x: Any, k: int = 0) -> Tensor:
    return matrices.triu(canonical(x), k)
