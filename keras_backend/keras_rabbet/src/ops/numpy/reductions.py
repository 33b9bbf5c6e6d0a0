"""Reductions."""

from typing import Any

import rabbet
from keras_rabbet.src.conversion import canonical, convert_to_tensor, floating, promote
from rabbet import Tensor
from rabbet.ops.reductions import count


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.sum(canonical(x), axis, keepdims)


def prod(x: Any, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    x = canonical(x) if dtype is None else convert_to_tensor(x, dtype)
    return convert_to_tensor(rabbet.prod(x, axis, keepdims), dtype)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.mean(floating(x), axis, keepdims)


def var(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.nn.moments(floating(x), axis, keepdims)[1]


def std(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.sqrt(var(x, axis, keepdims))


def average(x: Any, axis: Any = None, weights: Any = None) -> Tensor:
    if weights is None:
        return mean(x, axis)
    x, weights = promote(x, weights, inexact=True)
    if weights.ndim == 1 and isinstance(axis, int):
        weights = weights.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return (x * weights).sum(axis) / rabbet.broadcast_to(weights, x.shape).sum(axis)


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


all, any, argmax, argmin = rabbet.all, rabbet.any, rabbet.argmax, rabbet.argmin


def count_nonzero(x: Any, axis: Any = None) -> Tensor:
    return convert_to_tensor(x, "bool").sum(axis)


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    x = canonical(x) if dtype is None else convert_to_tensor(x, dtype)
    sums = rabbet.cumsum(x.reshape(-1), 0) if axis is None else rabbet.cumsum(x, axis)
    return sums if x.dtype == "bool" else sums.astype(x.dtype)
