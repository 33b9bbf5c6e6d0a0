"""Ops that make tensors."""

from typing import Any

import numpy as np

import rabbet
from keras_rabbet.src.conversion import canonical, convert_to_tensor, or_floatx, promote
from rabbet import Tensor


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


def _diagonal_offsets(rows: int, columns: int | None) -> Tensor:
    return rabbet.arange(rows if columns is None else columns) - rabbet.arange(rows)[:, None]


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    return (_diagonal_offsets(N, M) == k).astype(or_floatx(dtype))


def identity(n: int, dtype: Any = None) -> Tensor:
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    return (_diagonal_offsets(N, M) <= k).astype(or_floatx(dtype))


def tril(x: Any, k: int = 0) -> Tensor:
    x = canonical(x)
    return rabbet.where(_diagonal_offsets(*x.shape[-2:]) <= k, x, False)


def triu(x: Any, k: int = 0) -> Tensor:
    x = canonical(x)
    return rabbet.where(_diagonal_offsets(*x.shape[-2:]) >= k, x, False)
