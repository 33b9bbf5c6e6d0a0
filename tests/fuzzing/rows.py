"""Sums along rows and down columns, with element-wise work and views between them.

A GPU merges such loops, and computes arrays again where it reads them. All values are small
integers, so eager and compiled agree exactly.
"""

import math
from unittest import mock

import numpy as np

import rabbet as rb
from fuzzing.common import Dice, assert_equal, tensors

LENGTHS = [2, 3, 7, 8, 24, 33, 64, 100, 256, 257, 520, 768, 1100]


def _operand(dice, shape):
    """Whole, or the same along some axes, and maybe a view that starts or steps oddly."""
    kind = dice.pick("whole", "whole", "column", "row", "some")
    is_kept = {
        "whole": [True] * len(shape),
        "column": [*[False] * (len(shape) - 1), True],
        "row": [*[True] * (len(shape) - 1), False],
        "some": [dice.chance(0.5) for _ in shape],
    }[kind]
    *rows, length = (n if kept else 1 for n, kept in zip(shape, is_kept))
    start, step = dice.pick(*[(0, 1)] * 5, (1, 1), (4, 1), (0, 2))
    return (*rows, start + length * step), slice(start, None, step)


def _step(dice, pool, shape):
    x, y = pool[-dice.randint(1, 2)], dice.choice(pool)
    whole, last, others = rb.broadcast_to(x, shape), len(shape) - 1, tuple(range(len(shape) - 1))
    narrow = dice.pick("float16", "bfloat16", "int8", "int32", "float64")
    choices = [
        *[lambda: x + y, lambda: x * y, lambda: rb.where(x > y, x, 1 - y)],
        *[lambda: (whole * y).sum(last, keepdims=True), lambda: y - whole.max(last, keepdims=True)],
        *[lambda: whole - (whole + y).sum(last, keepdims=True)] * 3,
        *[lambda: (whole * y).sum(others, keepdims=True), lambda: whole.min(others, keepdims=True)],
        lambda: (x.astype(narrow) + y.astype(narrow)).astype(x.dtype),
        lambda: whole.astype(narrow).max(last, keepdims=True).astype(x.dtype),
        lambda: rb.where((whole > y + 5).any(last, keepdims=True), x, y),
        lambda: whole.argmax(last)[..., None].astype(x.dtype),
        lambda: ((whole + y).reshape(math.prod(shape[:-1]), -1) + 1).reshape(shape),
        lambda: (whole + y).reshape(-1, shape[0]).sum(1).reshape(-1)[: shape[-1]],
        lambda: 2 * (whole + y).sum(others, keepdims=True) - whole.max(others, keepdims=True),
        lambda: rb.flip(x + y, -1),
        lambda: rb.cumsum(whole, last),
        lambda: whole @ rb.ones((shape[-1], 1), x.dtype),
    ]
    return rb.fmod(dice.choice(choices)(), 7)


def check(dice, length=8, executor=None):
    columns = dice.choice(LENGTHS)
    shape = (
        *dice.pick((2,), (5,), (37,), (3, 4), (2, 3, 3), (columns if columns < 70 else 9,)),
        columns,
    )
    if dice.chance(0.2):
        shape = (1,) * (len(shape) - 1) + (columns,)
    dtype, seed = dice.pick("float32", "float32", "float16", "bfloat16"), dice.getrandbits(32)
    specs = [(shape, slice(None)), *(_operand(dice, shape) for _ in range(3))]

    def program(*inputs):
        own, pool = Dice(seed), [x[..., part] for x, (_, part) in zip(inputs, specs)][::-1]
        for _ in range(length):
            pool.append(_step(own, pool, shape))
        return [pool[-1], *own.sample(pool[len(inputs) :], 3)]

    inputs = [x.astype(dtype) for x in tensors(*(dice.integers(own) for own, _ in specs))]
    with mock.patch("rabbet.compiler.inlining._MIN_ELEMENTS", dice.pick(1, 1, np.inf)):
        compiled = rb.jit(program, executor=executor)(*inputs)
    assert_equal(compiled, program(*inputs), "compiled")
