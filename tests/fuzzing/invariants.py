"""Loops with an operand that is the same in every iteration, which invites hoisting and packing.

Compiled, they must equal a plain Python loop. Values are small integers, so exactly.
"""

import contextlib
import functools

import rabbet as rb
from fuzzing.common import assert_equal, pulled_back, signs, tensors
from fuzzing.control import Plain, Transformed
from fuzzing.harness import narrowest_vectors
from fuzzing.operands import disguised
from rabbet import nn


def _use(dice):
    """The shapes of the carry and the operand, and how an iteration combines them."""
    rows, width = dice.pick(1, 2, 7, 13, 30), dice.pick(3, 16, 20, 32, 40, 64, 72, 96, 128)
    channels = dice.pick(3, 16, 20)
    image = (2, 6, 6, channels)
    return dice.pick(
        *[((rows, width), (width, width), lambda x, w: x @ w)] * 5,
        ((width, rows), (width, width), lambda x, w: w @ x),
        ((2, rows, width), (width, width), lambda x, w: x @ w),
        ((rows, width), (24, width), lambda x, w: rb.clip(x @ w.T, -2, 2) @ w),
        ((rows, width), (rows, width), lambda x, w: x * w),
        ((rows, width), (rows, width), lambda x, w: x + w.sum(0) - rb.cumsum(w, 1)),
        ((rows, width), (9, width), lambda x, w: x + rb.take(w, x[:, 0].astype("int32") % 9, 0)),
        ((rows, width), (1, width), lambda x, w: w + rb.take(x, w[0].astype("int32"), 1)),
        ((rows, width), (rows, width), lambda x, w: rb.update(w, [0], x[-1], add=True) - x),
        (image, (3, 3, channels, channels), functools.partial(nn.conv, padding="same")),
        (image, (3, 3, channels, 1), functools.partial(nn.depthwise_conv, padding="same")),
    )


def _scanned(control, iterate, x, w):
    last, ys = control.scan(lambda c, shift: (iterate(c, w) + shift, c), x, x.reshape(-1)[:3])
    return last + ys[-1]


def _repeated(control, iterate, x, w):
    def body(carry):
        return carry[0] + 1, iterate(carry[1], w)

    return control.while_loop(lambda c: c[0] < 2, body, (rb.tensor(0), x), maximum_iterations=3)[1]


def _as_often_as_the_data_says(control, iterate, x, w):
    def body(carry):
        return carry[0] - 1, iterate(carry[1], w)

    return control.while_loop(lambda c: c[0] > 0, body, (x.sum().astype("int32") % 3, x))[1]


def _changed_by_an_outer_loop(control, iterate, x, w):
    def outer(carry, _):
        x, w = carry
        return (_scanned(control, iterate, x, w), rb.flip(w)), x

    return control.scan(outer, (x, w), rb.arange(2))[0][0]


def _in_some_iterations(control, iterate, x, w):
    def body(carry, i):
        return control.cond(i > 0, lambda: iterate(carry, w), lambda: -carry), i

    return control.scan(body, x, rb.arange(3))[0]


def _check_loop(dice):
    carry_shape, shape, combine = _use(dice)
    dtype = dice.pick("float32", "float64", *["int32"] * (len(shape) == 2 and dice.chance(0.3)))
    x, (w, view) = dice.integers(carry_shape, dtype), disguised(dice, shape, dtype, most=1)
    w[w == 0] = dice.pick(0, 1)
    others = _repeated, _as_often_as_the_data_says, _changed_by_an_outer_loop, _in_some_iterations
    loop = dice.pick(*[_scanned] * 4, *others)
    is_made_inside, has_gradient = dice.chance(0.5), dtype != "int32" and dice.chance(0.4)
    upstream = signs(dice)

    def iterate(x, w):
        return rb.clip(combine(x, view(w) if is_made_inside else w), -3, 3)

    def program(control):
        def forward(x, w):
            return loop(control, iterate, x, w if is_made_inside else view(w))

        return pulled_back(forward, upstream) if has_gradient else lambda x, w: (forward(x, w), ())

    compiled = rb.jit(program(Transformed))
    for operand in (w, -w):  # Nothing that was made from the first may outlive its call.
        y, gradients = compiled(*tensors(x, operand))
        expected, expected_gradients = program(Plain)(*tensors(x, operand))
        assert_equal(y, expected, "compiled")
        assert_equal(gradients, expected_gradients, "compiled gradient", slack=1e-4)


def check(dice):
    with narrowest_vectors() if dice.chance(0.4) else contextlib.nullcontext():
        _check_loop(dice)
