"""Networks exported to ONNX, in ONNX Runtime against the NumPy reference.

Their steps are what the exporter rewrites, and near misses of that. Any result may be read twice.
"""

import math

import numpy as np

import onnx_files
import rabbet as rb
from fuzzing.common import assert_equal
from rabbet import nn
from rabbet.export.onnx.sampling import Input
from rabbet.nn.norms import standardize
from rabbet.nn.resampling import resize_axis

_LATEST = 23  # The last opset that has anything new for the exporter.


class Steps:
    """Each method returns a function of a tensor like `x`, or None if it does not suit that."""

    def __init__(self, dice, is_fixed):
        self.dice, self.is_fixed = dice, is_fixed  # Whether only the batch's size may be free.

    def weight(self, *shape, around=0.0):
        spread = 0.3 if around else 1 / math.sqrt(math.prod(shape[:-1]))
        return rb.Variable(self.dice.rng.normal(around, spread, shape).astype("float32"))

    def axis(self, x):
        """One whose size is known."""
        return self.dice.randrange(1, x.ndim) if self.is_fixed else x.ndim - 1

    def along(self, x, axis, around=1.0):
        return self.weight(x.shape[axis], *[1] * (x.ndim - 1 - axis), around=around)

    def conv(self, x):
        dice, channels = self.dice, x.shape[-1]
        groups = dice.pick(1, 1, channels, math.gcd(channels, 2))
        size = [dice.pick(1, 2, 3) for _ in x.shape[1:-1]]
        kernel = self.weight(*size, channels // groups, groups * dice.pick(1, 2, 3, 8))
        options = {"strides": dice.pick(1, 1, 2), "padding": dice.pick("same", "same", "valid")}
        return x.ndim > 2 and (lambda x: nn.conv(x, kernel, **options))

    def downsample(self, x):
        """A residual block, which convolutions of one tap read with a stride."""
        dice, channels, rank = self.dice, x.shape[-1], x.ndim - 2
        sizes = [[dice.pick(1, 1, 2, 3) for _ in range(rank)], *[[1] * rank] * 3]
        kernels = [self.weight(*size, channels, channels) for size in sizes]
        strides, inner = (
            [dice.pick(2, 2, 2, 3) for _ in range(2)],
            dice.pick(self.activation, self.affine, self.gate)(x),
        )

        def step(x):
            y = nn.conv(inner(nn.conv(x, kernels[0], padding="same")), kernels[1])
            y = nn.relu(y + x)
            a, b = (nn.conv(y, k, strides=s) for k, s in zip(kernels[2:], strides))
            return a + b.mean(range(1, rank + 1), keepdims=True)

        return rank > 0 and step

    def conv_transpose(self, x):
        kernel = self.weight(*[2] * (x.ndim - 2), self.dice.pick(1, 3), x.shape[-1])
        return x.ndim > 2 and (lambda x: nn.conv_transpose(x, kernel, strides=2))

    def pool(self, x):
        pool, size = self.dice.pick(nn.max_pool, nn.average_pool), self.dice.pick(2, 3)
        options = {"strides": self.dice.pick(1, 2), "padding": self.dice.pick("same", "valid")}
        return x.ndim > 2 and (lambda x: pool(x, size, **options))

    def padded(self, x):
        widths = [(0, 0), *((self.dice.randrange(3), self.dice.randrange(3)) for _ in x.shape[2:])]
        before, after = self.dice.pick(nn.relu, rb.tanh), self.dice.pick(self.conv, self.pool)(x)
        return after and (lambda x: after(rb.pad(before(x), [*widths, (0, 0)])))

    def upsample(self, x):
        times = [self.dice.pick(1, 2, 2, 3) for _ in x.shape[1:]]
        mode = self.dice.pick(
            "repeat", "repeat", "nearest", "linear", "cubic" if self.is_fixed else "linear"
        )

        def step(x):
            for axis, count in enumerate(times, start=1):
                if mode == "repeat" or axis == x.ndim - 1:
                    x = rb.repeat(x, count, axis) if count > 1 else x
                else:
                    x = resize_axis(x, axis, count * x.shape[axis], mode, antialias=False)
            return x

        return step

    def affine(self, x):
        op = self.dice.pick(rb.add, rb.subtract, rb.multiply, rb.divide)
        operand = self.dice.pick(
            1.5, abs(self.along(x, -1 % x.ndim)) + 0.5, 2 + rb.tanh(self.along(x, self.axis(x)))
        )
        if op is not rb.divide and self.dice.chance(0.3):
            return lambda x: op(operand, x)
        return lambda x: op(x, operand)

    def batch_norm(self, x):
        axis = self.dice.pick(-1, -1, self.axis(x))
        mean, root, scale, offset = (self.weight(x.shape[axis], around=1.0) for _ in range(4))
        affine = self.dice.pick((scale, offset), (scale, offset), (None, offset), (scale, None))
        return lambda x: nn.batch_norm(x, mean, root * root + 0.1, *affine, axis=axis)

    def norm(self, x):
        dice = self.dice
        axes = dice.pick(
            (x.ndim - 1,), tuple(sorted(dice.sample(range(1, x.ndim), dice.randrange(1, x.ndim))))
        )
        affine = [dice.pick(None, self.along(x, self.axis(x))) for _ in range(2)]
        is_centred = dice.chance(0.7)
        return lambda x: standardize(x, axes, 0.1, *affine, is_centred=is_centred)

    def group_norm(self, x):
        groups = self.dice.pick(1, x.shape[-1], math.gcd(x.shape[-1], 2))
        scale, offset = self.along(x, x.ndim - 1), self.along(x, x.ndim - 1)
        return lambda x: nn.group_norm(x, groups, scale, offset, epsilon=0.1)

    def activation(self, x):
        slopes, k = self.along(x, self.axis(x), around=0.1), self.dice.pick(3, 3, 2)
        axis = self.dice.randrange(1, x.ndim)
        other = self.dice.pick(axis, axis, -1)
        return self.dice.pick(
            nn.relu,
            nn.gelu,
            nn.softplus,
            lambda x: nn.gelu(x, approximate=True),
            lambda x: nn.softmax(x, axis),
            lambda x: nn.log_softmax(x, (axis, other) if other % x.ndim != axis else axis),
            lambda x: (e := rb.exp(x - x.max(axis, keepdims=True))) / (e.sum(other, keepdims=True)),
            lambda x: x * nn.sigmoid(x),
            lambda x: x * rb.tanh(nn.softplus(x)),
            lambda x: nn.relu(x + k, 6) / 6,
            lambda x: x * (nn.relu(x + k, 6) * (1 / 6)),
            lambda x: x * nn.relu(x + k, 6) / 6,
            lambda x: x / (k - 2 + abs(x) + (k == 2)),
            lambda x: x / (1 + abs(x)),
            lambda x: rb.clip(x, k - 3.5, 0.25 if k == 3 else -2),
            lambda x: rb.where(x >= k - 3, x, x * 0.3),
            lambda x: rb.where(x > 0, x, 0.7 * rb.expm1(rb.where(x > 0, 0, x))),
            lambda x: nn.relu(x) + -slopes * nn.relu(-x),
        )

    def gate(self, x):
        axes = self.dice.pick(tuple(range(1, x.ndim - 1)), (x.ndim - 1,))
        summary = self.dice.pick(rb.mean, rb.mean, rb.max)
        return lambda x: x * nn.sigmoid(summary(x, axes, keepdims=True))

    def residual(self, x):
        inner, axis = self.any(x), self.dice.randrange(1, x.ndim)
        if not self.is_fixed:
            inner, axis = self.dice.pick(self.activation, self.norm, self.affine)(x), -1
        joins = self.dice.chance(0.3)

        def step(x):
            if (y := inner(x)).ndim != x.ndim:
                raise ValueError("It would broadcast against the batch.")
            return rb.concatenate([x, y], axis) if joins else y + x

        return inner and step

    def rearrange(self, x):
        axis, order = self.axis(x), [0, *self.dice.sample(range(1, x.ndim), x.ndim - 1)]
        picks = self.dice.rng.integers(0, x.shape[axis], 3)
        steps = [
            lambda x: rb.take(x, picks, axis),
            lambda x: rb.flip(x, axis),
            lambda x: rb.multiply(*rb.split(x, 2, axis)),
            lambda x: rb.cumsum(x, axis),
            lambda x: x.mean(tuple(range(1, x.ndim - 1))),
            lambda x: x.reshape(len(x), -1, x.shape[-1]),
        ]
        if self.is_fixed:
            steps += [
                lambda x: x.transpose(order),
                lambda x: x.reshape(len(x), -1),
                lambda x: x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :]),
                lambda x: x.reshape(len(x), *x.shape[:0:-1]),
            ]
        return self.dice.choice(steps)

    def dense(self, x):
        is_flat = self.is_fixed and self.dice.chance(0.3)
        kernel = self.weight(
            x.size // len(x) if is_flat else x.shape[-1], self.dice.pick(1, 4, x.shape[-1])
        )
        after = self.dice.pick(rb.tensor, lambda y: y + kernel[0], lambda y: y * kernel[0] - 1)
        return lambda x: after((x.reshape(len(x), -1) if is_flat else x) @ kernel)

    def attend(self, x):
        dice, heads = self.dice, self.dice.pick(1, 2)
        kernels = [self.weight(x.shape[-1], heads * size) for size in (3, 3, dice.pick(3, 4))]
        is_masked, is_biased, causal = (dice.chance(0.3) for _ in range(3))

        def step(x):
            q, k, v = ((x @ kernel).reshape(*x.shape[:2], heads, -1) for kernel in kernels)
            mask = (
                rb.arange(x.shape[1])[:, None] % 3 > rb.arange(x.shape[1]) % 2
            )  # Some rows empty.
            bias = x[:, None, None, :, 0] if is_biased else None
            y = nn.attention(q, k, v, mask=mask if is_masked else None, bias=bias, causal=causal)
            return y.reshape(*x.shape[:2], -1)

        return x.ndim == 3 and step

    def recur(self, x):
        sizes = self.dice.pick(3, 4), self.dice.pick(1, 3)
        loops = [self._loop(x, *sizes) for _ in range(self.dice.pick(1, 2, 2))]
        return x.ndim == 3 and (lambda x: rb.concatenate([loop(x) for loop in loops], -1))

    def _loop(self, x, gates, units):
        dice, options = self.dice, {"reverse": self.dice.chance(0.5)}
        options |= {"activation": rb.sin} if dice.chance(0.2) else {}
        options |= {"reset_after": dice.chance(0.5)} if gates == 3 else {}
        bias = self.weight(*[2] * options.get("reset_after", 0), gates * units)
        weights = [self.weight(n, gates * units) for n in (x.shape[-1], units)]
        weights.append(bias if dice.chance(0.8) else None)
        is_last, start = dice.chance(0.3), self.weight(x.shape[-1], units)
        has_state, flipped = dice.chance(0.3), dice.pick(1, 2)

        def step(x):
            state = x[:, 0] @ start if has_state else None
            if gates == 3:
                outputs, last = nn.gru(x, *weights, state=state, **options)
            else:
                outputs, (_, last) = nn.lstm(x, *weights, state=(None, state), **options)
            return last if is_last else rb.flip(rb.flip(outputs, 1), flipped)

        return step

    def packed(self, x):
        """Quantized weights, in groups of any size and order."""
        dice, copies = self.dice, self.dice.pick(1, 40 // x.shape[-1] + 1)
        depth, columns = copies * x.shape[-1], dice.pick(1, 3, 8)
        most, size = dice.pick(1, 7, 127), dice.pick(16, 24, depth)
        positions = np.arange(depth) // size
        positions = dice.rng.permutation(positions) if dice.chance(0.3) else positions
        count = positions.max() + 1
        codes, zeros = (
            rb.Variable(dice.integers((n, columns), "int8", most)) for n in (depth, count)
        )
        scales = self.weight(count, columns, around=1.0)
        divisors = dice.pick(most * depth, most * depth + abs(self.weight(depth, 1)))

        def step(x):
            own = [rb.take(table, positions).astype("float32") for table in (scales, zeros)]
            return rb.repeat(x, copies, -1) @ (
                own[0] * (codes.astype("float32") - own[1]) / divisors
            )

        return step

    def branch(self, x):
        first, second = self.affine(x), self.activation(x)
        return lambda x: rb.cond(x.sum() < math.inf, first, second, x)

    def any(self, x):
        common = [self.conv, self.affine, self.batch_norm, self.activation, self.rearrange]
        common += [self.dense]
        rare = [self.conv_transpose, self.pool, self.padded, self.upsample, self.norm, self.gate]
        rare += [self.group_norm, self.residual, self.residual, self.packed]
        rare += [
            self.downsample,
            self.branch,
            *[self.recur, self.attend] * (2 if x.ndim == 3 else 0),
        ]
        return self.dice.choice(2 * common + rare)(x)


def _integer_product(dice, depth):
    """It comes first, where no earlier rounding could move a number to the next integer."""
    codes = rb.Variable(dice.rng.choice([-128, -127, 3, 127], (depth, 3)).astype("int8"))
    divisors = rb.tensor(dice.pick(128.0, [100.0, 128.0, 200.0]))
    most, is_scaled = dice.pick(127, 127, 100), dice.chance(0.5)

    def step(x):
        scale = 127 / (abs(x).max(-1, keepdims=True) + 1e-7) if is_scaled else 90.0
        rounded = rb.clip(rb.round(x * scale), -most, most).astype("int8")
        return (rounded.astype("int32") @ codes.astype("int32")).astype("float32") / (
            scale * divisors
        )

    return step


def network(dice):
    """A function, the shape that it is exported for, and inputs of that shape."""
    spatial = [dice.pick(7, 8, 9) for _ in range(dice.pick(0, 1, 1, 2, 2, 2, 3))]
    shape = (dice.pick(1, 2), *spatial, dice.pick(1, 3, 4, 8))
    free = dice.pick(0, 0, 1, 1, min(len(shape) - 1, 3))
    shapes = [shape, tuple(n + dice.randrange(1, 4) * (i < free) for i, n in enumerate(shape))]
    batches = [dice.rng.normal(size=shape).astype("float32") for shape in shapes]
    maker, x, steps = Steps(dice, is_fixed=free < 2), rb.tensor(batches[0]), []
    first = [_integer_product(dice, shape[-1]) if dice.chance(0.1) else None, maker.conv(x)]
    for i in range(dice.randrange(4, 12)):
        step = first[i] if i < len(first) else maker.any(x)
        try:
            y = step(x) if step else None
        except ValueError:
            continue
        if y is not None and 0 < y.size < 20_000 and y.ndim <= 5:
            x, steps = y, [*steps, step]
    extra = dice.randrange(2 * len(steps) + 1)

    def function(x):
        results = [x]
        for step in steps:
            results.append(step(results[-1]))
        return [results[-1], *results[extra : extra + 1]]

    return function, (None,) * free + shape[free:], batches


def check(dice, runner=onnx_files.runner):
    function, shape, batches = network(dice)
    opset = dice.pick(16, 19, dice.randint(17, _LATEST))
    expected = [function(rb.tensor(x)) for x in batches]
    names = ["y"] * len(expected[0])
    run = runner(onnx_files.to_onnx(function, [Input("x", shape, "float32")], lambda: names, opset))
    for x, results in zip(batches, expected):
        assert_equal(run(x), results, f"shape {x.shape} at opset {opset}", slack=1e-4)
