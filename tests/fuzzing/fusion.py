"""Chains of ops that stress fusion, views and the reuse of memory, and assign two variables.

All values are small integers, so eager and compiled agree exactly, and their gradients nearly.
"""

import numpy as np

import rabbet as rb
from fuzzing.common import assert_each_pair_equal, in_each_way
from rabbet import nn
from rabbet_kernels.ir.dtypes import NUMPY

SIZES = [1, 2, 3, 5, 8, 17, 70]
# No gradient passes through the narrow floats, whose rounding would hide a real difference.
NARROW = [name for name in NUMPY if name not in ("float32", "float64", "complex64", "complex128")]


def _bounded(x):
    return rb.clip(x, -9, 9)


def _fit(x, shape):
    """Any tensor, stretched to `shape` through views."""
    count = int(np.prod(shape))
    flat = x.reshape(-1)[:count]
    if not flat.size:
        return rb.ones(shape) + x.sum()
    rows = -(-count // flat.size)
    return rb.broadcast_to(flat, (rows, flat.size)).reshape(rows * flat.size)[:count].reshape(shape)


def _partner(rng, x, pool):
    fitting = [
        y
        for y in pool
        if y.ndim <= x.ndim and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1]))
    ]
    if rng.random() < 0.8:
        return fitting[rng.integers(len(fitting))]
    return _fit(pool[rng.integers(len(pool))], [n if rng.random() < 0.7 else 1 for n in x.shape])


def _in_another_dtype(rng, x, y):
    dtype = str(rng.choice([*NARROW, "float64", "complex64"]))
    if dtype in NARROW:
        x, y = (rb.stop_gradient(abs(z) if "uint" in dtype else z) for z in (x, y))
    a, b = x.astype(dtype), y.astype(dtype)
    choices = [lambda: a + b, lambda: a * b, lambda: rb.where(a == b, a, b), lambda: a.sum(0)]
    if "int" in dtype:
        choices += [lambda: a // b, lambda: a ^ b, lambda: a >> b, lambda: rb.maximum(a, b)]
    # A sum of many narrow floats is rounded, in an order that may differ.
    count = 3 if "float" in dtype and dtype in NARROW else len(choices)
    return _bounded(choices[rng.integers(count)]().astype("float32"))


def _windowed(rng, x, y):
    rank, channels = int(rng.integers(1, 4)), int(rng.choice([1, 3, 8, 19]))
    size, strides = rng.integers(1, 4, (2, rank)).tolist()
    lengths = [int(n + rng.integers(12 // rank)) for n in size]
    images, filters = _fit(x, (rng.integers(1, 4), *lengths, channels)), int(rng.choice(SIZES[:6]))
    options = {"strides": strides, "padding": str(rng.choice(["same", "valid"]))}
    dilated = {"dilation": rng.integers(1, 3, rank).tolist(), "padding": "same"}
    choices = [
        lambda: nn.conv(images, _fit(y, (*size, channels, filters)), **options),
        lambda: nn.conv(images, _fit(y, (*size, channels, filters)), **dilated),
        lambda: nn.conv_transpose(images, _fit(y, (*size, filters, channels)), **options),
        lambda: nn.depthwise_conv(images, _fit(y, (*size, channels, 1 + filters % 2)), **options),
        lambda: nn.max_pool(images, size, **options),
        # 216 is a multiple of any window's count of cells, so the means are whole.
        lambda: rb.round(nn.average_pool(216 * images, size, **options)) + images.max(),
    ]
    return _bounded(choices[rng.integers(len(choices))]())


def _step(rng, pool, depth):
    x = pool[-1 - min(rng.geometric(0.4) - 1, len(pool) - 1)]
    x = x if x.ndim else x[None]
    y, axis = _partner(rng, x, [*pool, x]), int(rng.integers(x.ndim))
    axes = tuple(i for i in range(x.ndim) if i == axis or rng.random() < 0.3)
    keep, seed, order = bool(rng.integers(2)), rng.integers(1 << 30), rng.permutation(x.ndim)
    along = (slice(None),) * axis

    def nested(start, offset=0):
        inner, own = [*pool[-3:], start], np.random.default_rng(seed + offset)
        for _ in range(2):
            inner.append(_step(own, inner, depth + 1))
        return _bounded(_fit(inner[-1], start.shape) + start)

    choices = [
        *[lambda: _bounded(x + y), lambda: _bounded(x * y), lambda: _bounded(y - x)] * 2,
        lambda: rb.where(x > y, x, -y),
        lambda: nn.relu(x),
        *[lambda: _in_another_dtype(rng, x, y), lambda: _windowed(rng, x, y)] * 2,
        *[lambda: _bounded(x.sum(axes, keepdims=keep))] * 2,
        lambda: rb.transpose(x, order),
        lambda: x.reshape(x.shape[::-1]),
        lambda: rb.flip(x, axes),
        lambda: x[*along, x.shape[axis] // 3 :: 1 + keep],
        lambda: x[*along, : int(keep)],
        lambda: rb.pad(x, [(i == axis, 2 * (i in axes)) for i in range(x.ndim)]),
        lambda: rb.concatenate([x, rb.broadcast_to(y, x.shape)], axis),
        lambda: _bounded(rb.cumsum(x, axis)),
        lambda: rb.sort(x, axis),
        lambda: _bounded(x @ _fit(y, (x.shape[-1], SIZES[seed % len(SIZES)]))),
    ]
    if x.size:
        choices += [
            lambda: x.max(axes, keepdims=keep),
            lambda: _bounded(x.argmin(axis).astype("float32")),
            lambda: rb.take(x, rng.integers(-x.shape[axis], x.shape[axis], 3), axis),
            lambda: rb.take(x, _fit(y, (2, 2)).astype("int32") % x.shape[axis], axis),
            lambda: _bounded(rb.update(x, [[0, -1, 0]], x[-1], add=keep)),
        ]
    if x.size and depth < 2:
        choices += [
            lambda: rb.cond(y.sum() > 0, lambda: nested(x), lambda: nested(x, 1) if keep else x),
            lambda: rb.scan(lambda c, row: (nested(c + row), c), x[0], x[:4], reverse=keep)[1],
            lambda: rb.while_loop(lambda c: c.sum() != 0, nested, x, maximum_iterations=2),
        ]
    result = choices[rng.integers(len(choices))]()
    return result if result.size < 60_000 and result.ndim < 7 else x


def check(dice, length=None, executor=None):
    length = length or (12 if dice.chance(0.05) else 4)
    shape = [dice.choice(SIZES) for _ in range(dice.randint(1, 3))]
    x, *starts = (dice.integers(shape) for _ in range(3))
    seed, has_gradient = dice.getrandbits(32), dice.chance(0.5)

    def forward(x, state):
        rng, pool = np.random.default_rng(seed), [*(v.value for v in state), x]
        for _ in range(length):
            pool.append(_step(rng, pool, depth=0))
            if rng.random() < 0.15:
                state[rng.integers(2)].assign(_fit(pool[-1], x.shape))
        results = pool[-1], pool[-2], pool[rng.integers(len(pool))]
        return (pool[-1] * rng.integers(1, 4, pool[-1].shape)).sum(), results

    def program(x, state):
        if has_gradient:
            return rb.grad(forward, (0,), has_aux=True)(x, state)
        return (), forward(x, state)[1]

    def twice(run):
        state = [rb.Variable(start) for start in starts]
        first, second = (run(rb.tensor(x), state) for _ in range(2))
        return [*first[0], *second[0]], [*first[1], *second[1], *state]

    outcomes = in_each_way(twice, program, executor)
    assert_each_pair_equal({way: results for way, (_, results) in outcomes.items()})
    assert_each_pair_equal({way: grads for way, (grads, _) in outcomes.items()}, slack=1e-4)
