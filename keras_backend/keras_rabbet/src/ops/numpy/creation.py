"""Ops that make tensors."""

from typing import Any

import numpy as np

import rabbet
from keras_rabbet.src.conversion import canonical, convert_to_tensor, or_floatx, promote
from rabbet import Tensor, special
from rabbet.errors import shape_error
from rabbet.ops import matrices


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
    dtype = dtype or promote(*(x for x in (start, stop, step) if x is not None))[0].dtype
    return rabbet.arange(start, stop, 1 if step is None else step, or_floatx(dtype))


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = promote(start, stop, inexact=True)
    fractions, step = np.linspace(0, 1, int(num), endpoint=endpoint, retstep=True)
    along = rabbet.tensor(fractions, start.dtype).reshape(-1, *[1] * max(start.ndim, stop.ndim))
    points = rabbet.moveaxis(start * (1 - along) + stop * along, 0, axis)
    if dtype is not None:
        is_integer = "int" in or_floatx(dtype)
        points = convert_to_tensor(rabbet.floor(points) if is_integer else points, dtype)
    return (points, (stop - start) * float(step)) if retstep else points


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    exponents = linspace(start, stop, num, endpoint, axis=axis)
    return convert_to_tensor(convert_to_tensor(base, exponents.dtype) ** exponents, dtype)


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
