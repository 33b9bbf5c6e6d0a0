"""Means and spreads. In 16 bits their sums would overflow, so they are rounded only at the end."""

from typing import Any

import rabbet
from keras_rabbet.src.base.conversion import floating, to_result_type, with_room_to_square
from rabbet import Tensor
from rabbet.core.errors import shape_error
from rabbet.nn.activations import widen
from rabbet.ops import elementwise, matrices
from rabbet.ops.arguments import check_axes


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.mean(floating(x), axis, keepdims)


def var(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.nn.moments(floating(x), axis, keepdims)[1]


def std(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = floating(x)
    variance = rabbet.nn.moments(with_room_to_square(x), axis, keepdims)[1]
    return elementwise.root(variance).astype(x.dtype)


def average(x: Any, axis: Any = None, weights: Any = None) -> Tensor:
    if weights is None:
        return mean(x, axis)
    operands = to_result_type(x, weights, inexact=True)
    x, weights = map(with_room_to_square, operands)
    if axis is not None and weights.ndim < x.ndim:  # They are laid out as the averaged axes.
        axes = check_axes("average", axis, x.shape)
        if weights.shape != tuple(x.shape[i] for i in axes):
            raise shape_error("average", f"weights {weights.shape} miss axes {axes} of {x.shape}.")
        weights = weights.reshape((*weights.shape, *[1] * (x.ndim - len(axes))))
        weights = rabbet.moveaxis(weights, range(len(axes)), axes)
    total = rabbet.broadcast_to(weights, x.shape).sum(axis)
    return ((x * weights).sum(axis) / total).astype(operands[0].dtype)


def _mean_of(x: Tensor, is_counted: Tensor, axis: Any, keepdims: bool) -> Tensor:
    total = rabbet.sum(rabbet.where(is_counted, x, 0), axis, keepdims)
    return total / rabbet.sum(is_counted, axis, keepdims)


def _variance_of_numbers(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    is_number = x == x
    deviation = rabbet.where(is_number, x - _mean_of(x, is_number, axis, keepdims=True), 0)
    return _mean_of(deviation * deviation, is_number, axis, keepdims)


def nanmean(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    x, dtype = widen(floating(x))
    return _mean_of(x, x == x, axis, keepdims).astype(dtype)


def nanvar(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    x, dtype = widen(floating(x))
    return _variance_of_numbers(x, axis, keepdims).astype(dtype)


def nanstd(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = floating(x)
    variance = _variance_of_numbers(with_room_to_square(x), axis, keepdims)
    return elementwise.root(variance).astype(x.dtype)


def _covariance(op: str, x: Tensor) -> Tensor:
    """Of the rows, each of which is a variable."""
    if x.ndim > 2:
        raise shape_error(op, f"shape {x.shape} must have at most 2 dimensions.")
    rows = with_room_to_square(x).reshape((1,) * (2 - x.ndim) + x.shape)
    deviations = rows - rows.mean(1, keepdims=True)
    return deviations @ matrices.adjoint(deviations) / (rows.shape[1] - 1)


def cov(x: Any) -> Tensor:
    x = floating(x)
    covariance = _covariance("cov", x).astype(x.dtype)
    return covariance.reshape(()) if covariance.size == 1 else covariance


def corrcoef(x: Any) -> Tensor:
    x = floating(x)
    covariance = _covariance("corrcoef", x)
    steps = rabbet.arange(len(covariance))
    spreads = rabbet.sqrt(covariance[steps, steps])
    ratios = rabbet.clip(covariance / spreads / spreads[:, None], -1, 1).astype(x.dtype)
    return ratios.reshape(()) if ratios.size == 1 else ratios
