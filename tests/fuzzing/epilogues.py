"""Products and convolutions with pointwise work behind them, against the same ops run eagerly."""

import math

import rabbet as rb
from fuzzing.common import assert_all_agree, pulled_back, signs, tensors
from fuzzing.operands import disguised
from rabbet import nn


def _matmul(dice):
    batch = dice.pick((), (), (2,), (2, 3))
    rows, depth = dice.pick(1, 1, 2, 7, 13, 40, 150), dice.pick(1, 5, 64, 130, 900)
    columns = dice.pick(1, 3, 8, 16, 24, 37, 70, 96, 300)
    return rb.matmul, [(*batch, rows, depth), (*dice.pick((), batch), depth, columns)]


def _conv(dice):
    groups, size = dice.pick(1, 1, 1, 2, 3), dice.pick(1, 3, 3)
    channels, filters = dice.pick(1, 3, 16, 19), groups * dice.pick(4, 9, 16, 21)
    options = {"strides": dice.pick(1, 1, 2), "padding": dice.pick("same", "valid")}
    x = dice.pick(1, 2), dice.pick(4, 9), dice.pick(3, 10), groups * channels
    return lambda x, k: nn.conv(x, k, **options), [x, (size, size, channels, filters)]


def _sequence(dice):
    channels, filters = dice.pick(16, 19), dice.pick(16, 21, 128)
    shapes = [
        (dice.pick(1, 2), dice.pick(9, 30), channels),
        (dice.randint(3, 8), channels, filters),
    ]
    # With any zero, Winograd's way steps aside.
    return lambda x, k: nn.conv(x, rb.where(k == 0, 1, k), padding="same"), shapes


def _depthwise(dice):
    channels, strides = dice.pick(3, 16, 37), dice.pick(1, 2)
    shapes = [(dice.pick(1, 2), dice.pick(4, 9), dice.pick(3, 20), channels), (3, 3, channels, 1)]
    return lambda x, k: nn.depthwise_conv(x, k, strides=strides, padding="same"), shapes


def _pool(dice):
    shape = dice.pick(1, 2), dice.pick(4, 9), dice.pick(3, 20), dice.pick(3, 16, 37)
    pool, strides = dice.pick(nn.max_pool, nn.average_pool), dice.pick(1, 2)
    return lambda x, scale: pool(4 * x * scale, 2, strides=strides), [shape, shape[-1:]]


LAYERS = _matmul, _matmul, _conv, _conv, _sequence, _depthwise, _pool
# Each takes the product, the same with its operands doubled, and two more operands.
ENDINGS = (
    lambda y, again, u, v: y + u,
    lambda y, again, u, v: nn.relu(y * u + v),
    lambda y, again, u, v: v + nn.relu(u * (y - v)),
    lambda y, again, u, v: nn.relu((nn.relu(y + v, ceiling=6) - u) * u + u + v),
    lambda y, again, u, v: (u - y) * v,
    lambda y, again, u, v: rb.where(y > u, y, v),
    lambda y, again, u, v: (y + u) * (again() - v),
    lambda y, again, u, v: (y + u) * rb.flip(y, -1),
    lambda y, again, u, v: (y - u) + (y * v).sum(-1, keepdims=True),
    lambda y, again, u, v: y + rb.flip(u * u, -1) + v.sum(),
    lambda y, again, u, v: rb.floor(y / 2) + u,
    lambda y, again, u, v: (y > u).astype("int8").reshape(-1) * v.sum().astype(y.dtype),
    lambda y, again, u, v: rb.concatenate([y + u, y * v], -1),
    lambda y, again, u, v: rb.concatenate([v + 0 * u + again(), y], 0),
    lambda y, again, u, v: rb.pad(y + u, [(1, 0)] * y.ndim),
    lambda y, again, u, v: rb.swapaxes(y + u, 0, -1).reshape(-1),
    lambda y, again, u, v: rb.scan(lambda c, _: (c + again(), c * v), y + u, rb.arange(2))[1],
    lambda y, again, u, v: rb.cond(u.sum() > 0, lambda: again() + v, lambda: y - u),
)


def shape_for(dice, shape):
    """One that broadcasts to `shape`."""
    some = [dice.pick(n, 1) for n in shape]
    return dice.pick(shape, shape, shape[-1:], shape[-1:], (*shape[:-1], 1), (1,), some)


def check(dice):
    op, shapes = dice.pick(*LAYERS)(dice)
    dtype, ending = dice.pick("float32", "float32", "float32", "float64"), dice.pick(*ENDINGS)
    shape = op(*map(rb.zeros, shapes)).shape
    shapes += [shape_for(dice, shape), shape_for(dice, shape)]
    arrays, views = zip(*(disguised(dice, own, dtype, most=1) for own in shapes))

    def forward(*xs):
        a, b, u, v = (view(x) for view, x in zip(views, xs))
        return ending(op(a, b), lambda: op(a + a, b), u, v)

    # Sums over a larger result would not be exact.
    with_gradients = math.prod(shape) < 4000 and dice.chance(0.3)
    program = pulled_back(forward, signs(dice)) if with_gradients else forward
    assert_all_agree(program, tensors(*arrays), slack=1e-6)
