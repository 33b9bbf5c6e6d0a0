"""Layers that round float32 weights to halves, as mixed precision does, against eager ops.

Weights have more bits than a half, but so few that every sum is exact in any order.
"""

import rabbet as rb
from fuzzing.common import assert_all_agree, tensors
from fuzzing.epilogues import ENDINGS, LAYERS, shape_for
from fuzzing.operands import disguised
from rabbet import nn
from rabbet.ops.creation import bitcast
from rabbet_kernels.ir.dtypes import HALVES

# What makes a layer's input, which may then have other readers.
_BEGINNINGS = (
    lambda x: x,
    nn.relu,
    lambda x: rb.flip(x * 2, 0),
    lambda x: rb.concatenate([x[:1] + 1, x[1:]]),
    lambda x: rb.stack([x, -x]).max(0),
    lambda x: bitcast(bitcast(-x, dtype="int16") & -2, dtype=x.dtype),
    lambda x: rb.cond(x.max() > 0, lambda: -x, lambda: x),
)


def check(dice):
    (op, (x, kernel)), half = dice.pick(*LAYERS)(dice), dice.choice(HALVES)
    shape = op(rb.zeros(x), rb.zeros(kernel)).shape
    shapes = x, shape_for(dice, shape), shape_for(dice, shape)
    arrays, views = zip(*(disguised(dice, own, half, most=1) for own in shapes))
    stored, as_kernel = disguised(dice, kernel, "float32", most=3000)
    first = rb.Variable(stored / 1024)
    second = rb.Variable(dice.integers((shape[-1], dice.pick(1, 9, 40)), most=1) * 1.0001)
    begin, ending = dice.pick(*_BEGINNINGS), dice.pick(lambda y, *_: y, *ENDINGS)
    wanted = [name for name in ("input", "ending", "next", "weights") if dice.chance(0.4)]

    def forward(*xs):
        a, u, v = (view(x) for view, x in zip(views, xs))
        a, b = begin(a), as_kernel(first.astype(half))
        y = op(a, b)
        found = {
            "input": lambda: a * 3,
            "ending": lambda: ending(y, lambda: op(a + a, b), u, v),
            "next": lambda: y @ second.astype(half),
            "weights": lambda: b,
        }
        return [found[name]() for name in wanted] + [nn.relu(y + u) * v]

    assert_all_agree(forward, tensors(*arrays))
