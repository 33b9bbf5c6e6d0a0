"""The activations of `keras.ops.nn`."""

from typing import Any

import rabbet
from keras_rabbet.src.base.conversion import canonical, floating, with_room_to_square
from rabbet import Tensor, nn, where
from rabbet.nn.activations import widen, with_kept_slope
from rabbet.ops.reductions import positions_along

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def relu(x: Any) -> Tensor:
    return nn.relu(canonical(x))


def relu6(x: Any) -> Tensor:
    return nn.relu(canonical(x), 6)


def leaky_relu(x: Any, negative_slope: Any = 0.2) -> Tensor:
    x = floating(x)
    return where(x >= 0, x, x * rabbet.cast(negative_slope, x.dtype))


def elu(x: Any, alpha: Any = 1.0) -> Tensor:
    x = floating(x)
    # The inner `where` keeps the side that is not taken from overflowing in the gradient.
    return where(x > 0, x, alpha * rabbet.expm1(where(x > 0, 0, x)))


def selu(x: Any) -> Tensor:
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


def celu(x: Any, alpha: Any = 1.0) -> Tensor:
    x = floating(x)
    return where(x > 0, x, alpha * rabbet.expm1(where(x > 0, 0, x) / alpha))


def gelu(x: Any, approximate: bool = True) -> Tensor:
    return nn.gelu(floating(x), approximate)


def sigmoid(x: Any) -> Tensor:
    return nn.sigmoid(floating(x))


def log_sigmoid(x: Any) -> Tensor:
    return -nn.softplus(-floating(x))


def hard_sigmoid(x: Any) -> Tensor:
    return nn.relu(floating(x) + 3, 6) / 6


def sparse_sigmoid(x: Any) -> Tensor:
    return nn.relu(floating(x) + 1, 2) / 2


def silu(x: Any) -> Tensor:
    x = floating(x)
    return with_kept_slope(lambda x: x * nn.sigmoid(x), x)


def hard_silu(x: Any) -> Tensor:
    x = floating(x)
    return x * hard_sigmoid(x)


def glu(x: Any, axis: int = -1) -> Tensor:
    value, gate = rabbet.split(floating(x), 2, axis)
    return value * nn.sigmoid(gate)


def tanh(x: Any) -> Tensor:
    return rabbet.tanh(floating(x))


def hard_tanh(x: Any) -> Tensor:
    x = floating(x)
    return where(x > 1, 1, where(x < -1, -1, x))


def tanh_shrink(x: Any) -> Tensor:
    x = floating(x)
    return x - rabbet.tanh(x)


def soft_shrink(x: Any, threshold: Any = 0.5) -> Tensor:
    x = floating(x)
    return where(abs(x) <= threshold, 0, x - rabbet.sign(x) * threshold)


def hard_shrink(x: Any, threshold: Any = 0.5) -> Tensor:
    x = floating(x)
    return where(abs(x) <= threshold, 0, x)


def threshold(x: Any, threshold: Any, default_value: Any) -> Tensor:
    x = canonical(x)
    return where(x > threshold, x, default_value)


def softplus(x: Any) -> Tensor:
    return nn.softplus(floating(x))


def sparse_plus(x: Any) -> Tensor:
    x = floating(x)
    return where(x >= 1, x, nn.relu(x + 1) ** 2 / 4)


def squareplus(x: Any, b: Any = 4) -> Tensor:
    x = floating(x)
    wide = with_room_to_square(x)
    return ((wide + rabbet.sqrt(wide * wide + rabbet.cast(b, wide.dtype))) / 2).astype(x.dtype)


def softsign(x: Any) -> Tensor:
    x = floating(x)
    return x / (1 + abs(x))


def softmax(x: Any, axis: Any = -1) -> Tensor:
    return nn.softmax(floating(x), axis)


def log_softmax(x: Any, axis: Any = -1) -> Tensor:
    return nn.log_softmax(floating(x), axis)


def sparsemax(x: Any, axis: int = -1) -> Tensor:
    x, dtype = widen(floating(x))
    ranks = positions_along(x.shape, axis % x.ndim) + 1
    # The level at which the excess of the largest k values sums to 1 is highest for the right k.
    levels = (rabbet.cumsum(rabbet.flip(rabbet.sort(x, axis), axis), axis) - 1) / ranks
    return nn.relu(x - levels.max(axis, keepdims=True)).astype(dtype)
