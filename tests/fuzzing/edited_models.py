"""A Keras model that is edited between its steps, against a twin with `run_eagerly`."""

import types

import keras
import numpy as np

from fuzzing.common import Dice, assert_equal


def _new_model(dice, run_eagerly):
    """Its parts, by name. The classes are its own, so that a program may change their defaults."""
    hidden = keras.layers.Rescaling(1.0)

    class Gate(keras.layers.Layer):
        default = 1.0

        def __init__(self):
            super().__init__()
            self.factor, self.is_on, self.unread = 1.0, True, 0
            self.mask, self.options, self.shifts = np.ones(3, "float32"), {"gain": 1.0}, [0.0]
            self.settings = types.SimpleNamespace(gain=1.0)

        def call(self, x):
            gain = self.default * self.factor * self.options["gain"] * self.settings.gain
            y = hidden(x) * (gain * self.mask) + sum(self.shifts)
            return y if self.is_on else x

    class Scaled(keras.losses.Loss):
        scale = 1.0

        def call(self, y_true, y_pred):
            return self.scale * keras.ops.square(y_true - y_pred)

    def dense(units, **options):
        start = keras.initializers.Constant(dice.rng.uniform(-0.5, 0.5, (3, units)))
        return keras.layers.Dense(units, kernel_initializer=start, use_bias=False, **options)

    penalty, gate, loss = keras.regularizers.L2(0.25), Gate(), Scaled()
    first, last = dense(3, kernel_regularizer=penalty), dense(1)
    optimizer = keras.optimizers.SGD(0.01, clipvalue=0.75)
    model = keras.Model(inputs := keras.Input((3,)), last(gate(first(inputs))))
    model.compile(optimizer, loss, run_eagerly=run_eagerly)
    return types.SimpleNamespace(**locals())


# `value` is one of a few, so that earlier states come back.
_EDITS = {
    "an attribute": lambda m, value: setattr(m.gate, "factor", value),
    "a flag": lambda m, value: setattr(m.gate, "is_on", not m.gate.is_on),
    "an attribute that nothing reads": lambda m, value: setattr(m.gate, "unread", value),
    "a default, on the layer": lambda m, value: setattr(m.gate, "default", value),
    "a default, on the class": lambda m, value: setattr(m.Gate, "default", value),
    "an array, in place": lambda m, value: m.gate.mask.put(1, value),
    "an item of a dict": lambda m, value: m.gate.options.update({"gain": value}),
    "a list": lambda m, value: m.gate.shifts.append(value),
    "a plain object": lambda m, value: setattr(m.gate.settings, "gain", value),
    "a layer in a closure": lambda m, value: setattr(m.hidden, "scale", value),
    "a regularizer": lambda m, value: setattr(m.penalty, "l2", value),
    "the loss": lambda m, value: setattr(m.loss, "scale", value),
    "the optimizer": lambda m, value: setattr(m.optimizer, "clipvalue", value / 8),
    "the learning rate": lambda m, value: setattr(m.optimizer, "learning_rate", value / 50),
    "a weight": lambda m, value: m.last.kernel.assign(m.last.kernel * value),
    "trainable": lambda m, value: setattr(m.first, "trainable", not m.first.trainable),
}


def check(dice):
    twins = [_new_model(Dice(dice.number), run_eagerly) for run_eagerly in (False, True)]
    x, y = dice.rng.uniform(-1, 1, (2, 4, 3)).astype("float32")
    step = dice.pick(
        lambda model: model.train_on_batch(x, y[:, :1]),
        lambda model: model.train_on_batch(x, y[:, :1]),
        lambda model: model.test_on_batch(x, y[:, :1]),
        lambda model: model.predict_on_batch(x),
    )
    names, history = dice.sample(list(_EDITS), 2), []
    for _ in range(4):
        actual, expected = ((step(m.model), m.first.kernel, m.last.kernel) for m in twins)
        assert_equal(actual, expected, f"after editing {history}", slack=1e-5)
        history.append(dice.choice(names))
        value = dice.pick(0.5, 1.0, 1.5)
        for parts in twins:
            _EDITS[history[-1]](parts, value)
