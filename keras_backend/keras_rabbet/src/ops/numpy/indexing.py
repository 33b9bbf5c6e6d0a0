"""Ops that follow or produce indices."""

import math
from typing import Any

import rabbet
from keras_rabbet.src.base.conversion import along, canonical, convert_to_tensor
from keras_rabbet.src.base.layer_context import is_in_embedding
from rabbet import Tensor
from rabbet.core.errors import OutgrownError
from rabbet.ops.arguments import as_ints
from rabbet.ops.indexing import check_index
from rabbet_kernels.ir.dtypes import compute_dtype


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = along(x, axis)
    # Embedding only calls `take`, but there a negative id is a mistake, not a count from the end.
    if axis == 0 and is_in_embedding():
        return rabbet.nn.embedding(x, indices)
    return rabbet.take(x, indices, axis)


def take_along_axis(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = along(x, axis)
    return rabbet.take_along_axis(x, indices, axis)


def unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    indices, sizes = canonical(indices), as_ints(shape)
    flat = check_index("unravel_index", indices, math.prod(sizes))
    places = (flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))
    return tuple(place.astype(indices.dtype) for place in places)


def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return diagonal(x, offset, axis1, axis2).sum(-1)


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x = rabbet.moveaxis(canonical(x), (axis1, axis2), (-2, -1))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    steps = rabbet.arange(min(x.shape[-2:]))
    return x[..., steps, steps]


def diag(x: Any, k: int = 0) -> Tensor:
    x = canonical(x)
    if x.ndim != 1:
        return diagonal(x, k)
    steps = rabbet.arange(len(x))
    matrix = rabbet.zeros([len(x) + abs(k)] * 2, x.dtype)
    return rabbet.update(matrix, [steps + max(-k, 0), steps + max(k, 0)], x)


def bincount(x: Any, weights: Any = None, minlength: int = 0, sparse: bool = False) -> Tensor:
    """A trace takes the length to be `minlength`. A call with a larger value then runs eagerly."""
    x, length = convert_to_tensor(x, "int64"), minlength
    if not (x.is_traced and minlength):
        length = max(
            minlength, int(x.values_for("bincount without `minlength`").max(initial=-1)) + 1
        )
    x = check_index("bincount", x, length, wrap=False, noun="value", error=OutgrownError)
    weights = rabbet.tensor(1) if weights is None else canonical(weights)
    counts = rabbet.zeros((*x.shape[:-1], length), compute_dtype(weights.dtype))
    rows = [rabbet.arange(len(x))[:, None]] if x.ndim == 2 else []
    return rabbet.update(counts, [*rows, x], weights, add=True).astype(weights.dtype)
