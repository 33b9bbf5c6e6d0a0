"""Reductions."""

from typing import Any

import rabbet
from keras_rabbet.src.base.conversion import along, canonical, convert_to_tensor, floating
from keras_rabbet.src.ops.transforms import associative_scan
from rabbet import Tensor
from rabbet.nn.activations import widen
from rabbet.ops.reductions import count
from rabbet_kernels.ir.dtypes import compute_dtype


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.sum(canonical(x), axis, keepdims)


def prod(x: Any, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    x = canonical(x) if dtype is None else convert_to_tensor(x, dtype)
    return convert_to_tensor(rabbet.prod(x, axis, keepdims), dtype)


def _extreme(reduce: Any, combine: Any, x: Any, axis: Any, keepdims: bool, initial: Any) -> Tensor:
    x = canonical(x)
    if initial is None:
        return reduce(x, axis, keepdims)
    if count(x, axis) == 0:
        return rabbet.full(x.sum(axis, keepdims=keepdims).shape, initial, x.dtype)
    return combine(reduce(x, axis, keepdims), rabbet.cast(initial, x.dtype))


def max(x: Any, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    return _extreme(rabbet.max, rabbet.maximum, x, axis, keepdims, initial)


def min(x: Any, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    return _extreme(rabbet.min, rabbet.minimum, x, axis, keepdims, initial)


def _as_is(reduce: Any) -> Any:
    return lambda x, axis=None, keepdims=False: reduce(convert_to_tensor(x), axis, keepdims)


all, any, argmax, argmin = map(_as_is, (rabbet.all, rabbet.any, rabbet.argmax, rabbet.argmin))


def count_nonzero(x: Any, axis: Any = None) -> Tensor:
    return convert_to_tensor(x, "bool").sum(axis)


def ptp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return max(x, axis, keepdims) - min(x, axis, keepdims)


def _running(x: Any, axis: int | None, dtype: Any) -> tuple[Tensor, int]:
    x, axis = along(x if dtype is None else convert_to_tensor(x, dtype), axis)
    return x.astype("int32") if x.dtype == "bool" else x, axis


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    x, axis = _running(x, axis, dtype)
    return rabbet.cumsum(x, axis).astype(x.dtype)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    x, axis = _running(x, axis, dtype)
    products = associative_scan(rabbet.multiply, x.astype(compute_dtype(x.dtype)), axis=axis)
    return products.astype(x.dtype)


def diff(a: Any, n: int = 1, axis: int = -1) -> Tensor:
    if n < 0:
        raise ValueError(f"diff: order must be non-negative, not {n}.")
    x = rabbet.moveaxis(canonical(a), axis, 0)
    for _ in range(n):
        x = x[1:] != x[:-1] if x.dtype == "bool" else x[1:] - x[:-1]
    return rabbet.moveaxis(x, 0, axis)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    heights, dtype = widen(rabbet.moveaxis(floating(y), axis, -1))
    if x is not None:
        x = convert_to_tensor(x, heights.dtype)
        dx = diff(x if x.ndim == 1 else rabbet.moveaxis(x, axis, -1))
    widths = convert_to_tensor(dx, heights.dtype)
    return ((widths * (heights[..., 1:] + heights[..., :-1])).sum(-1) / 2).astype(dtype)
