"""`keras.ops.linalg`."""

import math
from typing import Any

import rabbet
from keras_rabbet.src.conversion import floating
from rabbet import Tensor
from rabbet.ops import linalg
from rabbet.ops.arguments import check_axes


def qr(x: Any, mode: str = "reduced") -> tuple[Tensor, ...]:
    return linalg.qr(floating(x), mode)


def _vector_norm(x: Tensor, order: Any, axes: tuple[int, ...]) -> Tensor:
    if order in (None, 2, "fro"):
        squares = rabbet.sum(x * x, axes, keepdims=True)
        # The slope of a square root at 0 is infinite, and would turn a zero row's gradient to NaN.
        return rabbet.where(squares == 0, 0, rabbet.sqrt(rabbet.where(squares == 0, 1, squares)))
    if order == 0:
        return rabbet.sum(x != 0, axes, keepdims=True).astype(x.dtype)
    if math.isinf(order):
        return (rabbet.max if order > 0 else rabbet.min)(x, axes, keepdims=True)
    return rabbet.sum(x**order, axes, keepdims=True) ** (1 / order)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = abs(floating(x))
    axes = check_axes("norm", axis, x.shape)
    if (
        ord is None
        or (len(axes), isinstance(ord, str)) == (1, False)
        or (len(axes), ord) == (2, "fro")
    ):
        result = _vector_norm(x, ord, axes)
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        summed, compared = axes[::-1] if math.isinf(ord) else axes
        result = _vector_norm(x.sum(summed, keepdims=True), ord * math.inf, (compared,))
    else:
        raise ValueError(f"norm: ord={ord!r} is not supported over {len(axes)} axes.")
    return result if keepdims else rabbet.squeeze(result, axes)
