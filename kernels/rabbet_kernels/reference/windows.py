"""Convolution and pooling on channels-last arrays, one whole-array operation per tap."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rabbet_kernels.ir.dtypes import NAMES, Array, Shape, reduction_identity
from rabbet_kernels.ir.window import Span, Window, tap_count
from rabbet_kernels.reference.arrays import matmul, total_type

Region = tuple[slice, ...]


def _span_taps(span: Span) -> Iterator[tuple[int, slice, slice]]:
    for tap in range(span.size):
        if outputs := span.outputs_reached(tap):
            first, last = span.position(outputs[0], tap), span.position(outputs[-1], tap)
            yield tap, slice(first, last + 1, span.stride), slice(outputs.start, outputs.stop)


def _taps(window: Window) -> Iterator[tuple[Shape, Region, Region]]:
    """Each tap, the inputs that it reads and the outputs that they go to. Padding is skipped."""
    for per_axis in itertools.product(*map(_span_taps, window)):
        tap, inputs, outputs = zip(*per_axis)
        yield tap, (slice(None), *inputs), (slice(None), *outputs)


def _like_input(like: Array, window: Window, channels: int) -> Array:
    shape = (len(like), *(span.input for span in window), channels)
    return np.zeros(shape, total_type(like, tap_count(window)))


def _like_output(like: Array, window: Window, channels: int) -> Array:
    shape = (len(like), *(span.output for span in window), channels)
    return np.zeros(shape, total_type(like, tap_count(window)))


def _by_group(x: Array, groups: int) -> Array:
    """(..., groups * n) as (groups, positions, n)."""
    positions = np.prod(x.shape[:-1], dtype=int)
    return x.reshape(positions, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _mix_channels(x: Array, matrices: Array) -> Array:
    """Each group of the channels of `x` times its own matrix, from (groups, inputs, outputs)."""
    groups, inputs, outputs = matrices.shape
    if inputs == outputs == 1:
        return x * matrices[:, 0, 0]
    rows = _by_group(x, groups)
    product = rows * matrices if inputs == 1 else matmul(rows, matrices)
    return product.swapaxes(0, 1).reshape(*x.shape[:-1], groups * outputs)


def conv(x: Array, kernel: Array, *, window: Window, groups: int) -> Array:
    y = _like_output(x, window, kernel.shape[-1])
    for tap, inputs, outputs in _taps(window):
        y[outputs] += _mix_channels(x[inputs], _by_group(kernel[tap], groups))
    return y


def conv_input_grad(grad: Array, kernel: Array, *, window: Window, groups: int) -> Array:
    dx = _like_input(grad, window, kernel.shape[-2] * groups)
    for tap, inputs, outputs in _taps(window):
        dx[inputs] += _mix_channels(grad[outputs], _by_group(kernel[tap], groups).swapaxes(1, 2))
    return dx


def conv_kernel_grad(x: Array, grad: Array, *, window: Window, groups: int) -> Array:
    matrix = x.shape[-1] // groups, grad.shape[-1]
    dk = np.zeros((*(span.size for span in window), *matrix), x.dtype)
    for tap, inputs, outputs in _taps(window):
        pixels, grads = _by_group(x[inputs], groups), _by_group(grad[outputs], groups)
        dk[tap] = matmul(pixels.swapaxes(1, 2), grads).swapaxes(0, 1).reshape(matrix)
    return dk


def _cells_per_window(window: Window, like: Array) -> Array:
    counts = []
    for span in window:
        starts = np.arange(span.output) * span.stride - span.low
        counts.append(np.minimum(starts + span.size, span.input) - np.maximum(starts, 0))
    return functools.reduce(np.multiply.outer, counts)[..., None].astype(like.dtype)


def average_pool(x: Array, *, window: Window) -> Array:
    y = _like_output(x, window, x.shape[-1])
    for _, inputs, outputs in _taps(window):
        y[outputs] += x[inputs]
    return y / _cells_per_window(window, y)


def average_pool_grad(grad: Array, *, window: Window) -> Array:
    share = grad / _cells_per_window(window, grad)
    dx = _like_input(grad, window, grad.shape[-1])
    for _, inputs, outputs in _taps(window):
        dx[inputs] += share[outputs]
    return dx


def max_pool(x: Array, *, window: Window) -> Array:
    y = _like_output(x, window, x.shape[-1])
    y[...] = reduction_identity("maximum", NAMES[x.dtype])
    for _, inputs, outputs in _taps(window):
        np.maximum(y[outputs], x[inputs], out=y[outputs])
    return y


def _winners(x: Array, y: Array, window: Window) -> Iterator[tuple[Region, Region, Array]]:
    """For each tap, where it holds the first maximum of its window."""
    undecided = np.ones(y.shape, bool)
    for _, inputs, outputs in _taps(window):
        wins = ((x[inputs] == y[outputs]) | np.isnan(x[inputs])) & undecided[outputs]
        undecided[outputs] ^= wins
        yield inputs, outputs, wins


def max_pool_grad(grad: Array, x: Array, y: Array, *, window: Window) -> Array:
    dx = np.zeros(x.shape, grad.dtype)
    for inputs, outputs, wins in _winners(x, y, window):
        dx[inputs] += np.where(wins, grad[outputs], 0)
    return dx


def max_pool_pick(values: Array, x: Array, y: Array, *, window: Window) -> Array:
    picked = np.zeros(y.shape, values.dtype)
    for inputs, outputs, wins in _winners(x, y, window):
        np.copyto(picked[outputs], values[inputs], where=wins)
    return picked


KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for kernel in (
        *(conv, conv_input_grad, conv_kernel_grad),
        *(average_pool, average_pool_grad, max_pool, max_pool_grad, max_pool_pick),
    )
}
