"""Ops that follow or produce indices."""

from typing import Any

import keras.src

import rabbet
from keras_rabbet.src.conversion import canonical, convert_to_tensor
from keras_rabbet.src.layer import running
from rabbet import Tensor


def _along(x: Any, axis: int | None) -> tuple[Tensor, int]:
    x = canonical(x)
    return (x.reshape(-1), 0) if axis is None else (x, axis)


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = _along(x, axis)
    # Embedding only calls `take`, but there a negative id is a mistake, not a count from the end.
    if axis == 0 and isinstance(running.layer, keras.src.layers.Embedding):
        return rabbet.nn.embedding(x, indices)
    return rabbet.take(x, indices, axis)


def take_along_axis(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = _along(x, axis)
    return rabbet.take_along_axis(x, indices, axis)


def sort(x: Any, axis: int | None = -1) -> Tensor:
    return rabbet.sort(*_along(x, axis))


def argsort(x: Any, axis: int | None = -1) -> Tensor:
    return rabbet.argsort(*_along(x, axis if convert_to_tensor(x).ndim else None))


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
    """Under tracing the length is `minlength`, and a larger value raises."""
    x = convert_to_tensor(x, "int32", sparse)
    length = minlength if x.is_traced and minlength else max(minlength, int(x.max()) + 1)
    weights = rabbet.tensor(1) if weights is None else canonical(weights)
    counts = rabbet.zeros((*x.shape[:-1], length), weights.dtype)
    rows = [rabbet.arange(len(x))[:, None]] if x.ndim == 2 else []
    return rabbet.update(counts, [*rows, x], weights, add=True)
