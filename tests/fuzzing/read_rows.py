"""Layers of which only some tokens or pixels are read, against the eager run."""

import rabbet as rb
from fuzzing.common import assert_equal
from rabbet import nn


def _window(dice):
    borders = [(dice.pick(0, 1, 3), dice.pick(0, 2)) for _ in range(2)]
    return {
        "strides": dice.pick(1, 1, 2, (1, 3)),
        "padding": dice.pick("same", "same", borders),
    }


def _layer(dice, weight):
    """Takes images, and earlier ones."""
    units, size, window = dice.pick(1, 3, 16), dice.pick(1, 1, 2, 3), _window(dice)
    dilation = dice.pick(1, 2)

    def padded(x):
        return rb.pad(x, [(0, 0), (size - 1, 0), (0, size - 1), (0, 0)])

    return dice.pick(
        lambda x, old: x @ weight(x.shape[-1], units) + weight(units),
        lambda x, old: x @ weight(x.shape[-1], units) + weight(1, 1, 1, units),
        lambda x, old: nn.conv(padded(x), weight(size, size, x.shape[-1], units), **window),
        lambda x, old: nn.conv(x, weight(1, 1, x.shape[-1], units), strides=window["strides"]),
        lambda x, old: nn.conv(x, weight(3, 2, x.shape[-1], 3), dilation=dilation, padding="same"),
        lambda x, old: nn.depthwise_conv(padded(x), weight(size, size, x.shape[-1], 1), **window),
        lambda x, old: x * weight(x.shape[2], 1) + weight(len(x), 1, 1, 1),
        lambda x, old: x * (x - x.max(-1, keepdims=True)),
        lambda x, old: x + x.sum(size, keepdims=True),
        lambda x, old: x + old if x.shape == old.shape else x.reshape(len(x), 1, -1, x.shape[-1]),
        lambda x, old: rb.swapaxes(x, 1, 2),
    )


def _index(dice):
    axes = slice(None), slice(None), slice(None, None, 2), slice(1, None, 3), slice(2), 0, -1
    return tuple(
        dice.pick(*axes, slice(None, None, -2)) for _ in range(dice.pick(1, 2, 2, 3, 3, 4))
    )


def check(dice):
    variables, position = {}, [0]

    def weight(*shape):
        if (key := (position[0], shape)) not in variables:
            variables[key] = rb.Variable(dice.integers(shape, "float32", most=2))
        return variables[key].value

    depth = dice.randint(2, 6)
    layers = [(_layer(dice, weight), dice.randint(0, i)) for i in range(depth)]
    index = _index(dice)
    others = dice.pick([], [], [(dice.randint(1, depth), dice.pick(index, _index(dice)))])

    def model(x):
        made = [x]
        for position[0], (layer, earlier) in enumerate(layers):
            made.append(rb.mod(layer(made[-1], made[earlier]), 5))  # Keeps every sum exact.
        return [made[layer][at] for layer, at in [(depth, index), *others]]

    shape = dice.pick(1, 2, 5), dice.pick(1, 4, 7), dice.pick(3, 8), dice.pick(1, 3, 16)
    x = rb.tensor(dice.integers(shape), "float32")
    assert_equal(rb.jit(model)(x), model(x), "compiled against eager")
