"""Products and convolutions of operands with many zeros, and a batch norm's steps behind them."""

import numpy as np

import rabbet as rb
from fuzzing.common import assert_all_agree, pulled_back, signs, tensors
from fuzzing.operands import disguised
from rabbet import nn
from rabbet_kernels.ir.dtypes import HALVES, NUMPY


def _matmul(dice, columns):
    batch, rows = dice.pick((), (), (2,)), dice.pick(23, 50, 129, 300)
    depth = dice.pick(31, 32, 65, 100, 385, 800)
    return rb.matmul, [(*batch, rows, depth), (*dice.pick((), batch), depth, columns)]


def _conv(dice, columns):
    groups, size, channels = dice.pick(1, 1, 2), dice.pick(1, 1, 2, 3), dice.pick(7, 33, 70)
    options = dice.pick({}, {"strides": 2}, {"dilation": 2})
    x = dice.pick(1, 3), dice.pick(7, 12), dice.pick(8, 13), groups * channels
    kernel = size, size, channels, groups * columns
    return lambda x, k: nn.conv(x, k, padding="same", **options), [x, kernel]


_ENDINGS = (
    lambda y, u, v: y,
    lambda y, u, v: nn.relu((y + v - u) * v + u),
    lambda y, u, v: (y - u) * v + v,
    lambda y, u, v: rb.where(y > u, y, v),
)


def check(dice):
    op, shapes = dice.pick(_matmul, _conv)(dice, dice.pick(32, 64, 80, 101, 128, 200, 270))
    dtype = dice.pick("float32", "float32", *HALVES)
    arrays, views = zip(*(disguised(dice, shape, dtype, most=1) for shape in shapes))
    # The share of zeros varies along the first axis, so that some blocks skip them and some do not.
    shares = np.linspace(dice.pick(0, 0.5, 0.9), dice.pick(0.5, 0.9, 1), len(arrays[0]))
    arrays[0].T[dice.rng.random(arrays[0].T.shape) < shares] = 0
    columns, ending = op(*map(rb.zeros, shapes)).shape[-1], dice.pick(*_ENDINGS)
    u, v = tensors(*dice.integers((2, columns), NUMPY[dtype], most=1))
    is_prepared = dice.chance(0.4)
    weight = rb.Variable(arrays[1], arrays[1].dtype)

    def forward(a, b):
        return ending(op(views[0](a), views[1](weight.value if is_prepared else b)), u, v)

    program = pulled_back(forward, signs(dice)) if dice.chance(0.4) else forward
    assert_all_agree(program, tensors(*arrays))
