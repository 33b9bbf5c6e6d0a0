"""Images read between their pixels: at any points, and on a scaled grid."""

import numpy as np

from fuzzing.common import assert_all_agree, tensors
from fuzzing.operands import disguised
from rabbet.nn import resampling

_ODD_POINTS = np.nan, np.inf, -np.inf, 1e30, -3e9, 2.0**31, 2.0**24 + 2, -1e-30, -0.5, 0.5


def _warp(dice, image, dtype):
    shape = (dice.pick(1, image[0]), dice.randint(1, 9), dice.randint(1, 9))
    rows, columns = (dice.integers(shape, dtype, most=dice.pick(40, 400)) / 4 for _ in range(2))
    for _ in range(dice.randrange(4)):
        dice.pick(rows, columns).flat[dice.randrange(rows.size)] = dice.choice(_ODD_POINTS)
    fill = dice.integers(dice.pick((), image[-1:]), dtype)
    is_linear, edge = dice.chance(0.7), dice.choice(list(resampling.EDGES))

    def op(x, rows, columns, fill):
        return resampling.warp(x, rows, columns, is_linear, edge, fill)

    return op, (rows, columns, fill), 0


def _resize(dice, image, dtype):
    axis, size = dice.randrange(4), dice.randint(1, 30)
    name, antialias = dice.choice(["nearest", *resampling.FILTERS]), dice.chance(0.5)
    return lambda x: resampling.resize_axis(x, axis, size, name, antialias), (), 1e-5


def check(dice):
    image = (dice.randint(1, 3), *(dice.pick(1, 2, 7, 23) for _ in range(2)))
    image, dtype = (*image, dice.pick(1, 2, 3, 3, 4, 8, 19)), dice.pick("float32", "float64")
    x, view = disguised(dice, image, dtype)
    op, others, slack = dice.pick(_warp, _warp, _resize)(dice, image, dtype)

    def program(x, *others):
        return op(view(x), *others)

    assert_all_agree(program, tensors(x, *others), slack=slack)
