"""Ops that sort, search and rank."""

import math
from typing import Any

import numpy as np

import rabbet
from keras_rabbet.src.base.conversion import (
    along,
    canonical,
    check_choice,
    convert_to_tensor,
    floating,
    to_result_type,
)
from rabbet import Tensor
from rabbet.core.errors import shape_error
from rabbet.ops import searching
from rabbet.ops.arguments import check_axes
from rabbet_kernels.ir.dtypes import compute_dtype


def sort(x: Any, axis: int | None = -1) -> Tensor:
    return rabbet.sort(*along(x, axis))


def argsort(x: Any, axis: int | None = -1) -> Tensor:
    return rabbet.argsort(*along(x, axis if convert_to_tensor(x).ndim else None))


def searchsorted(sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    check_choice("side", side, ("left", "right"))
    line, values = to_result_type(sorted_sequence, values)
    if line.ndim != 1:
        raise shape_error("searchsorted", f"it only supports 1-D sequences, not {line.shape}.")
    return searching.searchsorted(line, values, after_equals=side == "right")


def digitize(x: Any, bins: Any) -> Tensor:
    x, edges = to_result_type(x, bins)
    is_falling = (edges[:1] > edges[-1:]).any()
    passed = searchsorted(rabbet.where(is_falling, edges[::-1], edges), x, "right")
    return rabbet.where(is_falling, len(edges) - passed, passed)


def isin(x1: Any, x2: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    x, members = to_result_type(x1, x2)
    members = sort(members, None)
    is_found = searchsorted(members, x, "right") > searchsorted(members, x)
    return (is_found & ~rabbet.isnan(x)) ^ bool(invert)


def quantile(
    x: Any, q: Any, axis: Any = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    check_choice("method", method, ("linear", "lower", "higher", "midpoint", "nearest"))
    x = floating(x)
    axes, shares = (
        check_axes("quantile", axis, x.shape),
        convert_to_tensor(q, compute_dtype(x.dtype)),
    )
    kept = [size for i, size in enumerate(x.shape) if i not in axes]
    count = math.prod(x.shape[i] for i in axes)
    ordered = rabbet.sort(rabbet.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, count))
    ordered = rabbet.moveaxis(ordered, -1, 0).astype(shares.dtype)

    place = rabbet.clip(shares * (count - 1), 0, count - 1)
    low, high = (ordered[rounded(place).astype("int32")] for rounded in (rabbet.floor, rabbet.ceil))
    part = (place - rabbet.floor(place)).reshape((*shares.shape, *[1] * len(kept)))
    if method == "linear":
        result = rabbet.where(low == high, low, low * (1 - part) + high * part)
    elif method == "nearest":
        result = ordered[rabbet.round(place).astype("int32")]
    else:
        result = {"lower": low, "higher": high, "midpoint": (low + high) / 2}[method]
    result = rabbet.where(rabbet.isnan(ordered[-1]), math.nan, result).astype(x.dtype)
    return rabbet.expand_dims(result, [shares.ndim + i for i in axes]) if keepdims else result


def percentile(
    x: Any, q: Any, axis: Any = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    return quantile(x, convert_to_tensor(q, "float64") / 100, axis, method, keepdims)


def median(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return quantile(x, 0.5, axis, "midpoint", keepdims)


def nonzero(x: Any) -> tuple[Tensor, ...]:
    return tuple(map(rabbet.tensor, np.nonzero(convert_to_tensor(x).values_for("nonzero"))))


def unique(
    x: Any,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """Each NaN counts as a value of its own. With `size`, this can be traced."""
    flat, own_axis = along(x, axis)
    items = rabbet.moveaxis(flat, own_axis, 0)
    rows = items.reshape(len(items), math.prod(items.shape[1:]))
    order = searching.sort_rows(rows)
    is_first = rabbet.concatenate([[True], (rows[order[1:]] != rows[order[:-1]]).any(1)])[
        : len(rows)
    ]
    groups, found = rabbet.cumsum(is_first, 0) - 1, is_first.sum()
    size = int(found.values_for("unique without `size`")) if size is None else size

    def per_group(values: Any) -> Tensor:
        slots = rabbet.minimum(groups, size)
        return rabbet.update(rabbet.zeros(size + 1, "int32"), [slots], values, add=True)[:size]

    is_real = rabbet.arange(size) < found
    index = rabbet.where(is_real, per_group(order * is_first), order[:1].sum())
    values = items[index] if len(items) else rabbet.zeros((size, *items.shape[1:]), items.dtype)
    if fill_value is not None:
        fill = convert_to_tensor(fill_value, values.dtype)
        values = rabbet.where(is_real.reshape(size, *[1] * (values.ndim - 1)), values, fill)
    inverse = rabbet.update(groups, [order], groups)
    inverse = inverse.reshape(canonical(x).shape) if axis is None else inverse
    extras = zip((index, inverse, per_group(1)), (return_index, return_inverse, return_counts))
    results = rabbet.moveaxis(values, 0, own_axis), *(part for part, is_asked in extras if is_asked)
    return results if len(results) > 1 else results[0]
