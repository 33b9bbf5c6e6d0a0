"""Shape inference declares a number for just those sizes that are fixed, and refuses no layer that
suits some size."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import rabbet
import random_models
from helpers import assert_close, normal
from random_models import FIXED_LENGTH, VARYING, Custom


def declared(function, *shapes):
    inputs = [keras.Input(shape) for shape in shapes or [(None, 4)]]
    return Custom(lambda xs: function(*xs))(inputs).shape


def test_random_models_compute_the_shapes_that_they_declare(monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "numpy")
    random_models.check(range(60))


@pytest.mark.parametrize("name", VARYING | FIXED_LENGTH)
def test_a_length_is_declared_only_if_it_is_fixed(name):
    for k in (7, 96, 5000):
        batch, length, channels = declared(lambda x, k=k: (VARYING | FIXED_LENGTH)[name](x, k))
        assert (batch, length is None, channels) == (None, name in VARYING, 4)


@pytest.mark.parametrize("name", ["drop_head", "drop_tail", "stride", "quotient", "if_equal"])
def test_no_constant_is_too_large_to_be_noticed(name):
    assert declared(lambda x: VARYING[name](x, 10**9)) == (None, None, 4)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.reshape(x, (*ops.shape(x)[:2], 2, -1)), (None, None, 2, 2)),
        (lambda x: ops.reshape(ops.max(x, 1)[..., None], (len(x), -1)), (None, 4)),
        (lambda x: ops.reshape(x, (-1, 4)), (None, 4)),
        (lambda x: ops.reshape(x, (37, -1, 4)), (37, None, 4)),
        (lambda x: ops.reshape(x, (8, 10, 4)), (8, 10, 4)),
        (lambda x: x + ops.ones((8, 23, 4)), (8, 23, 4)),
        (lambda x: x[5000, 7000:], (None, 4)),
        (lambda x: x[:, ops.shape(x)[1] :], (None, 0, 4)),
        (lambda x: ops.squeeze(x), (None, None, 4)),
        (lambda x: x + np.ones((23, 4), "float32")[: int(x.shape[1])], (None, None, 4)),
        (lambda x: ops.zeros((2 if int(x.shape[1]) == 41 else 3,)), (None,)),
        (lambda x: ops.zeros((2 if x.shape[1] % 7 == 3 else 3,)), (None,)),
        (lambda x: sum(x[:, i] for i in range(x.shape[1])), (None, 4)),
        (lambda x: ops.stack(ops.unstack(x, axis=1)[:50], 1), (None, None, 4)),
    ],
)
def test_one_input(function, expected):
    assert declared(function) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: a[:, b.shape[1] :], (None, None, 4)),
        (lambda a, b: b[:, int(a.shape[1]) :], (None, None, 4)),
        (lambda a, b: ops.zeros((a.shape[1] // b.shape[1],)), (None,)),
        (lambda a, b: (a + b)[:, 300], (None, 4)),
        (lambda a, b: ops.concatenate([a[:, 1:], b], -1)[:, :9], (None, None, 8)),
        (lambda a, b: ops.concatenate([a, ops.repeat(b, 3, 1)], -1), (None, None, 8)),
        (lambda a, b: ops.concatenate([a, b], 1)[:, :2], (None, 2, 4)),
    ],
)
def test_two_inputs_of_different_lengths(function, expected):
    assert declared(function, (None, 4), (None, 4)) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x[:, x.shape[2] :, 0], (None, None, 3)),
        (lambda x: ops.reshape(x, (len(x), 28, 30, 3)), (None, 28, 30, 3)),
        (lambda x: (x + ops.ones((28, 30, 1)))[:, 0], (None, 30, 3)),
        (lambda x: (x + ops.swapaxes(x, 1, 2))[:, :9], (None, None, None, 3)),
        (lambda x: ops.max_pool(ops.max_pool(x, 4), 4)[:, :2, :1], (None, None, 1, 3)),
    ],
)
def test_images(function, expected):
    assert declared(function, (None, None, 3)) == expected


def test_a_layer_may_insist_on_sizes_in_its_own_words():
    def picky(x):
        assert x.shape[0] == 8
        assert x.shape[1] > 200 and x.shape[1] % 7 == 3
        return x

    def opaque(x):
        if len(x[0]) != 41:
            raise RuntimeError("The length must be 41.")
        return x

    assert declared(picky) == (8, None, 4)
    assert declared(opaque) == (None, 41, 4)


def test_a_layer_that_suits_no_size_raises_its_real_fault():
    with pytest.raises(rabbet.ShapeError, match=r"(?s)custom.*matmul.*\(5, 2\)"):
        declared(lambda x: x[:, 500] @ ops.ones((5, 2)))
    with pytest.raises(rabbet.ShapeError, match="matmul"):
        declared(lambda x: sum(x[:, i] for i in range(0, x.shape[1], 8)) @ ops.ones((5, 2)))
    with pytest.raises(rabbet.ShapeError, match="number of outputs"):
        declared(lambda x: ops.unstack(x, axis=1))
    with pytest.raises(AttributeError, match="no_such_thing"):
        declared(lambda x: [x[:, i] for i in range(x.shape[1])].no_such_thing)


def test_weights_are_not_made_to_fit_a_stand_in():
    class Flat(layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(ops.reshape(x, (len(x), -1)))

    with pytest.raises(ValueError, match="incompatible"):
        Flat()(keras.Input((None, 4)))


def test_a_layer_that_builds_its_own_layers_is_searched_too():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.short, self.long = layers.Dense(2), layers.Dense(2)

        def call(self, x):
            return (self.long if x.shape[1] > 500 else self.short)(x)[:, :50]

    block = Block()
    assert block(keras.Input((None, 4))).shape == (None, None, 2)
    assert len(block.weights) == 4


@pytest.mark.parametrize("kind", [Custom, layers.Lambda])
def test_a_layer_may_return_sizes(kind, executor):
    given, x = keras.Input((None, 3)), normal(2, 5, 3)
    length, whole = kind(lambda x: ops.shape(x)[1])(given), kind(lambda x: ops.shape(x))(given)
    half = kind(lambda x: 0.5)(given)
    assert [y.shape for y in (length, *whole, half)] == [()] * 5
    scaled = given * whole[2]
    model = keras.Model(given, scaled * half / ops.cast(length, "float32"))
    assert_close(model(x), x * 0.3)
    assert_close(model.predict(x, verbose=0), x * 0.3)


def test_a_size_promotes_as_an_integer_does_and_is_saved_as_one():
    seen = []

    def scale(x):
        seen.append(x.shape[1])
        return ops.cast(x[:, 200], "int16") * (x.shape[1] % 1000)

    assert Custom(scale)(keras.Input((None,))).dtype == "int16"
    assert set(map(type, [*copy.deepcopy(seen), *pickle.loads(pickle.dumps(seen))])) == {int}


def _halve_until_small(x):
    while ops.max(abs(x)) > 1:
        x = x / 2
    return x


def _guarded(x):
    assert ops.all(ops.isfinite(x)) and not ops.any(ops.isnan(x)) and ops.sum(x * x) > 0
    return x


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * 2 if ops.sum(x) > 0 else x, ("batch", 5, 4)),
        (lambda x: x[..., :2] if ops.max(x) > 1e9 else x, ("batch", 5, None)),
        (lambda x: x[..., :2] if float(ops.max(x)) > 100 else x, ("batch", 5, None)),
        (lambda x: x[x > 0], (None,)),
        (lambda x: x[x > 1e9], (None,)),
        (lambda x: x[ops.max(x, -1) > -1e9], (None, 4)),
        (lambda x: ops.stack(ops.nonzero(x), 1), (None, 3)),
        (lambda x: x[:, : ops.argmax(x[0, :, 0])], ("batch", None, 4)),
        (lambda x: ops.array(np.unique(x)), (None,)),
        (lambda x: ops.array(np.median(x, 1)), ("batch", 4)),
        (_halve_until_small, ("batch", 5, 4)),
        (_guarded, ("batch", 5, 4)),
    ],
)
def test_a_layer_may_need_values(function, expected, batch):
    given, x = keras.Input((5, 4), batch_size=batch), 3 * normal(2, 5, 4)
    y = Custom(function)(given)
    assert y.shape == tuple(batch if n == "batch" else n for n in expected)
    assert_close(keras.Model(given, y)(x), function(ops.array(x)))


def test_values_are_made_up_for_a_small_volume():
    assert declared(lambda x: x[x[..., 0] > 0], (None, None, None, 2)) == (None, 2)


def test_made_up_values_change_no_variable():
    class Counting(layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight((), "zeros", trainable=False)
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, x):
            self.calls.assign_add(1)
            return x[keras.random.uniform(x.shape[:2], seed=self.seeds) > 0.5]

    layer = Counting()
    assert layers.Dense(2)(layer(keras.Input((None, 4)))).shape == (None, 2)
    assert_close([layer.calls, layer.seeds.state], [np.array(0.0), np.array([1, 0])], 0)
