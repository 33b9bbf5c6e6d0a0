"""Plain loops and formulas in NumPy, which share no code with Rabbet."""

import itertools
import math

import numpy as np

erf = np.vectorize(math.erf, otypes=["float64"])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardize(x, axis, epsilon=1e-3):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def window_starts(length, extent, stride, padding, ceil_mode=False):
    """Where each window begins along one axis. `padding` is a name or a (low, high) pair."""
    if padding == "causal":
        return [i - extent + 1 for i in range(0, length, stride)]
    if padding == "same":
        starts = range(0, length, stride)
        return [i - max(starts[-1] + extent - length, 0) // 2 for i in starts]
    low, high = (0, 0) if padding == "valid" else padding
    slack = stride - 1 if ceil_mode else 0
    starts = range(-low, length + high + slack - extent + 1, stride)
    return [i for i in starts if i + extent <= length + high or i < length]


def windows(shape, size, strides, dilation, padding, ceil_mode=False):
    """The output's spatial shape, and for each output the (tap, input position) pairs inside."""
    paddings = [padding] * len(shape) if isinstance(padding, str) else padding
    starts = [
        window_starts(n, (k - 1) * d + 1, s, p, ceil_mode)
        for n, k, s, d, p in zip(shape, size, strides, dilation, paddings)
    ]
    cells = {}
    for out in itertools.product(*(range(len(axis)) for axis in starts)):
        taps = [
            (tap, tuple(axis[o] + t * d for axis, o, t, d in zip(starts, out, tap, dilation)))
            for tap in np.ndindex(*size)
        ]
        cells[out] = [(t, at) for t, at in taps if all(0 <= i < n for i, n in zip(at, shape))]
    return tuple(map(len, starts)), cells


def pool(reduce, x, size, strides, padding, ceil_mode=False):
    shape, cells = windows(x.shape[1:-1], size, strides, [1] * len(size), padding, ceil_mode)
    y = np.zeros((len(x), *shape, x.shape[-1]))
    for out, taps in cells.items():
        y[:, *out] = reduce([x[:, *at] for _, at in taps], axis=0)
    return y


def conv(x, kernel, strides, dilation, padding):
    shape, cells = windows(x.shape[1:-1], kernel.shape[:-2], strides, dilation, padding)
    groups = x.shape[-1] // kernel.shape[-2]
    y = np.zeros((len(x), *shape, kernel.shape[-1]))
    for out, taps in cells.items():
        for tap, at in taps:
            pairs = zip(np.split(x[:, *at], groups, -1), np.split(kernel[tap], groups, -1))
            y[:, *out] += np.hstack([a.astype("float64") @ b for a, b in pairs])
    return y


def conv_transpose_uncropped(x, kernel, strides, dilation):
    size = kernel.shape[:-2]
    shape = [
        (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(x.shape[1:], strides, size, dilation)
    ]
    y = np.zeros((len(x), *shape, kernel.shape[-2]))
    for at, tap in itertools.product(np.ndindex(*x.shape[1:-1]), np.ndindex(*size)):
        out = tuple(i * s + t * d for i, s, t, d in zip(at, strides, tap, dilation))
        y[:, *out] += x[:, *at] @ kernel[tap].T
    return y


def attention(query, key, value, allowed=True, bias=0):
    key, value = (np.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = np.einsum("bthd,bshd->bhts", query, key) / math.sqrt(query.shape[-1]) + bias
    return np.einsum("bhts,bshd->bthd", softmax(np.where(allowed, scores, -np.inf)), value)


def recur(cell, x, states, mask, reverse):
    outputs = np.zeros((*x.shape[:2], states[0].shape[1]))
    for t in range(x.shape[1])[:: -1 if reverse else 1]:
        new = cell(x[:, t], *states)
        states = new if mask is None else [np.where(mask[:, t, None], *p) for p in zip(new, states)]
        outputs[:, t] = states[0]
    return outputs, states


def lstm(x, kernel, recurrent, bias, mask=None, reverse=False):
    def cell(x, h, c):
        i, f, g, o = np.split(x @ kernel + h @ recurrent + bias, 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c

    return recur(cell, x, [np.zeros((len(x), len(recurrent)))] * 2, mask, reverse)


def gru(x, kernel, recurrent, bias, mask=None, reverse=False):
    def cell(x, h):
        reset_after = bias.ndim == 2
        xz, xr, xh = np.split(x @ kernel + (bias[0] if reset_after else bias), 3, 1)
        hz, hr, hh = np.split(h @ recurrent + (bias[1] if reset_after else 0), 3, 1)
        z, r = sigmoid(xz + hz), sigmoid(xr + hr)
        recalled = r * hh if reset_after else (r * h) @ np.split(recurrent, 3, 1)[2]
        return [z * h + (1 - z) * np.tanh(xh + recalled)]

    return recur(cell, x, [np.zeros((len(x), len(recurrent)))], mask, reverse)
