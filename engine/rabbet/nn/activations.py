"""Activations, and the softmax family."""

import math
from collections.abc import Callable
from typing import Any

from rabbet.core.context import context
from rabbet.core.primitive import identity
from rabbet.core.tensors import Tensor
from rabbet.ops import elementwise as ops
from rabbet.ops.arguments import Axes, check_axes
from rabbet.ops.creation import cast, ones_like, promote, tensor
from rabbet.ops.elementwise import sigmoid
from rabbet.ops.shapes import squeeze
from rabbet.transforms.autodiff import stop_gradient, with_gradient
from rabbet.transforms.tape import is_tracked, recording
from rabbet_kernels.ir.dtypes import FLOATS, compute_dtype

__all__ = ["gelu", "log_softmax", "logsumexp", "relu", "sigmoid", "softmax", "softplus", "widen"]


def widen(x: Any) -> tuple[Tensor, str]:
    """`x` in the dtype to compute in, and the float dtype that the result should have."""
    (x,) = promote(x, inexact=True)
    return cast(x, compute_dtype(x.dtype)), x.dtype


def relu(x: Any, ceiling: float | None = None) -> Tensor:
    x = tensor(x)
    if x.dtype not in FLOATS:
        return ops.clip(x, False, ceiling)
    return ops.rectify(x, math.inf if ceiling is None else ceiling)


def softplus(x: Any) -> Tensor:
    (x,) = promote(x, inexact=True)
    y = ops.maximum(x, 0) + ops.log1p(ops.exp(-ops.abs(x)))
    return with_gradient([y], [x], lambda grad: [grad * sigmoid(x)])[0]


def with_kept_slope(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """An element-wise function whose gradient keeps one array, its slope, instead of several.

    Both are computed in at least float32, and rounded once.
    """

    def narrow(x: Tensor) -> Tensor:
        wide, dtype = widen(x)
        return cast(function(wide), dtype)

    if not (is_tracked(x) or context.is_replayed):
        return narrow(x)
    source = identity(x)
    with recording([source]) as tape:
        y = narrow(source)
    (slope,) = tape.gradients([(y, ones_like(y))], [source])
    return with_gradient([y], [x], lambda grad: [grad * slope])[0]


def _gelu(x: Tensor) -> Tensor:
    return x * ops.normal_cdf(x)


def _approximate_gelu(x: Tensor) -> Tensor:
    return x * (0.5 * ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) + 0.5)


def gelu(x: Any, approximate: bool = False) -> Tensor:
    (x,) = promote(x, inexact=True)
    return with_kept_slope(_approximate_gelu if approximate else _gelu, x)


def peak_of(x: Tensor, axis: Axes) -> Tensor:
    """What to subtract so that `exp` cannot overflow. It cancels out, so it needs no gradient."""
    x = stop_gradient(x)
    return x.max(axis, keepdims=True) if x.size else x.sum(axis, keepdims=True)


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    x, dtype = widen(x)
    powers = ops.exp(x - peak_of(x, axis))
    y = powers / powers.sum(axis, keepdims=True)

    def rule(grad: Tensor) -> list[Tensor]:
        return [y * (grad - (grad * y).sum(axis, keepdims=True))]

    return cast(with_gradient([y], [x], rule)[0], dtype)


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    x, dtype = widen(x)
    shifted = x - peak_of(x, axis)
    y = shifted - ops.log(ops.exp(shifted).sum(axis, keepdims=True))

    def rule(grad: Tensor) -> list[Tensor]:
        return [grad - ops.exp(y) * grad.sum(axis, keepdims=True)]

    return cast(with_gradient([y], [x], rule)[0], dtype)


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x, dtype = widen(x)
    peak = peak_of(x, axis)
    peak = ops.where(ops.isfinite(peak), peak, 0)
    y = cast(peak + ops.log(ops.exp(x - peak).sum(axis, keepdims=True)), dtype)
    return y if keepdims else squeeze(y, check_axes("logsumexp", axis, x.shape))
