"""A Keras model that is called and edited in turn, against a twin whose calls are not compiled."""

import keras
import numpy as np
from keras import layers

import rabbet
from call_paths import both_ways, observe
from fuzzing.common import Dice
from helpers import assert_close

_WIDTH = 4


class _Own(layers.Layer):
    """Its count shows in its result."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.count, self.supports_masking = inner, 0, True

    def call(self, x):
        self.count += 1
        self.add_loss(keras.ops.mean(x * x))
        return self.inner(x) + self.count / 8


def _attention():
    x = keras.Input((None, _WIDTH))
    return keras.Model(x, x + layers.MultiHeadAttention(2, 2, dropout=0.25)(x, x))


_LAYERS = (
    lambda: layers.Dense(_WIDTH, "tanh"),
    lambda: layers.Dense(_WIDTH, activity_regularizer="l1"),
    lambda: layers.Conv1D(_WIDTH, 2, padding="causal"),
    lambda: layers.BatchNormalization(momentum=0.5, epsilon=0.5),
    lambda: layers.Dropout(0.25),
    lambda: layers.GaussianNoise(0.5),
    lambda: layers.GRU(_WIDTH, return_sequences=True, dropout=0.25),
    lambda: layers.SimpleRNN(_WIDTH, return_sequences=True),
    layers.Identity,
    _attention,
)


def _new_layer(dice, depth):
    if depth == 0 or dice.chance(0.6):
        return dice.choice(_LAYERS)()
    block = keras.Sequential([_new_layer(dice, depth - 1) for _ in range(dice.randint(1, 2))])
    return _Own(block) if dice.chance(0.5) else block


def _edit(dice, model):
    layer = dice.choice(model._flatten_layers())
    for name, value in (("rate", 0.5), ("stddev", 0.25), ("activation", keras.ops.sin)):
        if name in vars(layer):
            setattr(layer, name, value)
    if dice.chance(0.3):
        layer.trainable = not layer.trainable
    if layer.trainable_weights:
        (weight := dice.choice(layer.trainable_weights)).assign(weight * 0.5)


def _with_gradients(model, ids, training):
    def loss(_):
        seen = observe(model, ids, training=training)
        return keras.ops.mean(keras.ops.sin(seen[0])) + sum(seen[2][: ids.shape[1] % 3]), seen

    return rabbet.grad(loss, has_aux=True)(model.trainable_weights)


def _script(dice):
    first = layers.Embedding(5, _WIDTH, "random_normal", mask_zero=dice.chance(0.5))
    rest = [_new_layer(dice, 2) for _ in range(dice.randint(1, 3))]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), first, *rest])
    signatures = [((2, dice.randint(1, 5)), dice.pick(None, False, True)) for _ in range(2)]
    seen = []
    for i in range(12):
        shape, training = signatures[i >= 6 and dice.chance(0.5)]
        ids = dice.ids(shape, 5) + np.eye(1, shape[1], dtype="int32")  # No row is all masked.
        call = _with_gradients if dice.number % 2 else observe
        seen.append(call(model, np.minimum(ids, 4), training=training))
        if i >= 6 and dice.chance(0.4):
            _edit(dice, model)
    return seen


def check(dice):
    actual, expected, runs = both_ways(lambda: _script(Dice(dice.number)))
    assert_close(actual, expected, 1e-4)
    assert runs
