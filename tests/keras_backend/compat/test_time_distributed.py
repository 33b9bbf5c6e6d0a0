"""A long `TimeDistributed` compiles to one loop, and does what Keras's Python loop does."""

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers, ops

import rabbet
from helpers import assert_close, normal

X = normal(4, 19, 3)
X[1, 7:] = 0


class Masked(layers.Layer):
    def __init__(self):
        super().__init__()
        self.scale = layers.Rescaling(0.5)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, mask=None):
        self.add_loss(ops.mean(x**2))
        return self.scale(x) + ops.cast(mask, x.dtype)[:, None]


class Counting(layers.Layer):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def call(self, x):
        self.calls += 1
        return x * self.calls


def busy():
    dense = layers.Dense(3, activity_regularizer="l2")
    return keras.Sequential([dense, layers.BatchNormalization(), layers.Dropout(0.5, seed=1)])


def model_of(make_inner, steps=19):
    keras.utils.set_random_seed(0)
    x = keras.Input((steps, 3))
    hidden = layers.Dense(3, use_bias=False)(x)
    return keras.Model(x, layers.TimeDistributed(make_inner())(hidden, mask=ops.any(x, -1)))


@pytest.mark.parametrize("make_inner", [busy, Masked])
def test_compiled_training_is_eager_training(make_inner):
    def train(eagerly):
        model = model_of(make_inner)
        model.compile(keras.optimizers.SGD(0.01), "mse", run_eagerly=eagerly)
        return [model.train_on_batch(X, X) for _ in range(2)], [v.numpy() for v in model.variables]

    assert_close(train(False), train(True), 1e-3)


def test_a_stateless_call_gets_the_updates_and_losses():
    model = model_of(busy)
    state = (
        [v.value for v in model.trainable_variables],
        [v.value for v in model.non_trainable_variables],
    )

    def call(x):
        y, updated, losses = model.stateless_call(*state, x, training=True, return_losses=True)
        return y, updated, sum(losses)

    assert_close(rabbet.jit(call)(X), call(X), 1e-4)


def test_the_graph_does_not_grow_with_the_steps():
    model = model_of(busy, steps=None)
    run = rabbet.jit(lambda x: model(x, training=True))
    assert len(run.graph(X).nodes) == len(run.graph(normal(4, 2000, 3)).nodes)


def test_a_layer_that_keeps_state_in_python_runs_for_each_step():
    layer = layers.TimeDistributed(Counting())
    layer.build(X.shape)
    layer.layer.calls = 0
    assert_close(rabbet.jit(layer)(X), X * np.arange(1, 20)[:, None])


def test_an_export_takes_any_length(tmp_path):
    model = model_of(busy, steps=None)
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for x in (X, X[:1, :3], X[:2, :1]):
        assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], model(x))
