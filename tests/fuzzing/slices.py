"""Layers on a batch, some of which mix its samples, against the eager run."""

import rabbet as rb
from fuzzing.common import assert_equal
from rabbet import nn

# Each takes images, and earlier ones of the same batch.
_APART = (
    lambda x, old: x + old.sum((1, 2, 3), keepdims=True),
    lambda x, old: x * x.max((1, 2), keepdims=True),
    lambda x, old: rb.concatenate([x, -x], -1),
    lambda x, old: rb.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)]),
    lambda x, old: rb.flip(rb.swapaxes(x, 1, 2), 1) + 1,
    lambda x, old: nn.max_pool(x, 2, strides=1, padding="same"),
    lambda x, old: 4 * nn.average_pool(rb.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)]), 2, strides=1),
    lambda x, old: x @ rb.swapaxes(x, 2, 3),
    lambda x, old: x + old if x.shape == old.shape else x[:, :, :, ::2],
)
_MIXING = (
    lambda x, old: x + rb.flip(x, 0),
    lambda x, old: x - x.max(0),
    lambda x, old: x * old[-1, 0, 0, 0],
    lambda x, old: rb.concatenate([x[1:], x[:1]]),
    lambda x, old: rb.swapaxes(x, 0, 1).reshape(x.shape),
    lambda x, old: (x.reshape(len(x), -1) @ x.reshape(-1, len(x)))[:, None, :, None],
    lambda x, old: rb.concatenate([x, x])[::2],
    lambda x, old: rb.cumsum(x, 0),
)


def _layer(dice, weight):
    units, size = dice.pick(1, 3, 16, 21), dice.pick(1, 3)
    window = {"strides": dice.pick(1, 1, 2), "padding": "same"}
    return dice.pick(
        lambda x, old: x @ weight(x.shape[-1], units) + weight(units),
        lambda x, old: nn.conv(x, weight(size, size, x.shape[-1], units), **window),
        lambda x, old: nn.depthwise_conv(x, weight(3, 3, x.shape[-1], 1), **window),
        lambda x, old: nn.conv_transpose(x, weight(size, size, units, x.shape[-1]), **window),
        lambda x, old: x * (weight(x.shape[-1]) * 2 - 1) + weight(len(x), 1, 1, 1),
        lambda x, old: rb.take(weight(9, units), x[..., 0].astype("int32") % 9, axis=0),
        lambda x, old: rb.take(x, x[:, 0, 0, 0].astype("int32") % len(x), axis=0),
        *dice.choices(_APART, k=3),
        dice.choice(_MIXING),
    )


def check(dice):
    variables, position = {}, [0]

    def weight(*shape):
        if (key := (position[0], shape)) not in variables:
            variables[key] = rb.Variable(dice.integers(shape, "float32", most=2))
        return variables[key].value

    depth = dice.randint(2, 6)
    layers = [(_layer(dice, weight), dice.randint(0, i)) for i in range(depth)]
    also_returned = dice.randint(1, depth)

    def model(x):
        made = [x]
        for position[0], (layer, earlier) in enumerate(layers):
            made.append(rb.mod(layer(made[-1], made[earlier]), 5))  # Keeps every sum exact.
        return made[-1] + weight(1), made[also_returned]

    shape = dice.pick(2, 3, 4, 6, 7, 16), dice.pick(1, 4, 6), dice.pick(3, 6), dice.pick(3, 16)
    x = rb.tensor(dice.integers(shape), "float32")
    expected = model(x)
    for i, actual in enumerate(rb.jit(model)(x)):
        assert_equal(actual, expected[i], f"result {i}")
