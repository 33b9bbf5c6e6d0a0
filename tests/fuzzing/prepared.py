"""Layers on weights that change between calls of several shapes, against the eager run."""

import numpy as np

import rabbet as rb
from fuzzing.common import assert_equal
from fuzzing.operands import disguised


def _layer(dice, width, weight):
    """A function of images with `width` channels, and the channels that it gives."""
    kind, units = dice.pick("dense", "conv", "norm", "recurrent"), dice.pick(3, 16, 21, 70)
    if kind == "dense":
        kernel, bias = weight(width, units), weight(units)
        return lambda x: x @ kernel() + bias(), units
    if kind == "conv":
        size = dice.pick(1, 3)
        kernel = weight(size, size, width, units)
        return lambda x: rb.nn.conv(x, kernel(), padding="same"), units
    if kind == "norm":
        scale, mean = weight(width), weight(width)
        return lambda x: x * (scale() * 2 - 1) + mean() * scale(), width
    kernel = weight(width, width)

    def step(h, x):
        h = rb.clip(h @ kernel() + x, -3, 3)
        return h, h

    return lambda x: rb.scan(step, x[0], x)[1], width


def check(dice):
    dtype, variables, layers = dice.pick("float32", "float32", "float64"), [], []

    def weight(*shape):
        array, view = disguised(dice, shape, dtype, most=2)
        if dice.chance(0.5):
            array, view = dice.integers(shape, dtype, most=2), lambda x: x
        variables.append(variable := rb.Variable(array, array.dtype))
        return lambda: view(variable.value)

    width = channels = dice.pick(3, 16, 21)
    for _ in range(dice.randint(1, 3)):
        layer, width = _layer(dice, width, weight)
        layers.append(layer)

    def model(x):
        for layer in layers:
            x = rb.mod(layer(x), 5)  # Keeps every sum exact.
        return x

    compiled, negated = rb.jit(model), rb.jit(lambda v: v.assign(-v))
    batches = [dice.pick(1, 2, 5) for _ in range(2)]
    for call in range(5):
        x = rb.tensor(dice.integers((dice.choice(batches), 6, 6, channels)), dtype)
        actual = compiled(x)
        if dice.chance(0.5) or call == 4:  # An eager read moves the weights, so not every time.
            assert_equal(actual, model(x), f"call {call}")
        for variable in dice.choices(variables, k=dice.randint(0, 2)):
            if dice.chance(0.5):
                negated(variable)
            else:
                variable.assign(dice.integers(variable.shape, np.float32, most=2))
