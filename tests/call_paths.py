"""Runs a script of direct calls twice: op by op on the reference, and as a user would."""

import contextlib
import functools
import os
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

import eager_paths
from helpers import assert_close, normal
from keras_rabbet.src.base.call_programs import CallProgram
from rabbet.runtime import devices

X = normal(3, 4)
IDS = np.array([[1, 2, 0], [3, 0, 0]], "int32")


@contextlib.contextmanager
def compiling():
    """Gives a list, which gets an item for each program that runs to its end."""
    runs, run = [], CallProgram.__call__

    def counted(program, data):
        result = run(program, data)
        runs.append(1)
        return result

    with (
        mock.patch.dict(os.environ, RABBET_COMPILE_CALLS="1"),
        mock.patch.object(devices, "prebuilt_cpu", lambda: devices.cpu()),
        mock.patch.object(CallProgram, "__call__", counted),
    ):
        yield runs


def observe(model, *args, **kwargs):
    """All that a call gives and leaves behind."""
    result = model(*args, **kwargs)
    masks = [getattr(x, "_keras_mask", None) for x in keras.tree.flatten((result, args))]
    return result, masks, model.losses, [np.array(x) for x in model.variables]


def both_ways(script):
    """What `script()` gives with compiled calls and without, and how many programs ran."""
    with eager_paths.on_the_reference():
        keras.utils.set_random_seed(0)
        expected = script()
    with compiling() as runs:
        keras.utils.set_random_seed(0)
        return script(), expected, len(runs)


def check(script, runs, tolerance=1e-5):
    actual, expected, count = both_ways(script)
    assert_close(actual, expected, tolerance)
    assert count == runs, f"{count} programs ran"


def thrice(model, *args, **kwargs):
    return [observe(model, *args, **kwargs) for _ in range(3)]


def stack(*parts, shape=(4,), **options):
    return keras.Sequential([keras.Input(shape, **options), *parts])


def mlp():
    hidden = layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.5)
    return stack(*hidden, layers.Dense(2))


class Own(keras.Model):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks, self.between = blocks, lambda: None

    def call(self, x):
        for block in self.blocks:
            x = block(x)
            self.between()
        return x


def spying(calls, function):
    @functools.wraps(function)
    def spy(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    return spy


def subclass(layer, name, calls):
    layer.__class__ = type("Sub", (type(layer),), {name: spying(calls, getattr(type(layer), name))})


class Penalty(keras.regularizers.Regularizer):
    def __init__(self, calls, function=ops.sum):
        self.function = spying(calls, function)

    def __call__(self, x):
        return self.function(x)


def patch(owner, name, calls, setter=setattr):
    setter(owner, name, spying(calls, getattr(owner, name)))
