"""Models that cannot be built by tracing, weights that join late, and builds that are cut short."""

import itertools
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import rabbet
from helpers import assert_close, normal

X, Y, KERNEL = normal(6, 3), normal(6, 2), normal(3, 2)
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be compiled")
both_ways = pytest.mark.parametrize("run_eagerly", [False, True])


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "numpy")


def dense():
    return layers.Dense(2, use_bias=False, kernel_initializer=keras.initializers.Constant(KERNEL))


def after_a_step(weights=1.0):
    return KERNEL - 0.1 * X.T @ (weights * (X @ KERNEL - Y)) * 2 / Y.size


class Branching(layers.Layer):
    def call(self, x):
        return x if ops.max(x) > 0 else -x


class Subclassed(keras.Model):
    def __init__(self, *stack):
        super().__init__()
        self.stack = list(stack)

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def positive_targets(y, p):
    return ops.sum(((y - p) ** 2)[y > 0]) / y.size


def positives(y, p):
    return ops.cast(len(ops.nonzero(y > 0)[0]), "float32")


@both_ways
@pytest.mark.parametrize("way", ["fit", "train_on_batch"])
@pytest.mark.parametrize("kind", [Subclassed, lambda *stack: keras.Sequential(stack)])
def test_a_layer_a_loss_and_a_metric_may_all_need_values(kind, way, run_eagerly):
    def compiled():
        model = kind(Branching(), dense())
        optimizer = keras.optimizers.SGD(0.1)
        model.compile(optimizer, positive_targets, metrics=[positives], run_eagerly=run_eagerly)
        return model

    expected = [np.mean((Y > 0) * (X @ KERNEL - Y) ** 2), np.sum(Y > 0)]
    assert_close(compiled().evaluate(X, Y, verbose=0), expected)
    model = compiled()
    getattr(model, way)(X, Y)
    assert_close([*model.get_weights(), model.optimizer.iterations], [after_a_step(Y > 0), 1])


class Learner(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = dense()

    def train_step(self, data):
        def loss(_):
            return ops.mean((self.net(data[0]) - data[1]) ** 2)

        value, grads = rabbet.value_and_grad(loss)(self.trainable_weights)
        self.optimizer.apply_gradients(zip(grads, self.trainable_weights))
        return {"error": value}


class WithOtherCall(Learner):
    def call(self, x, time):
        return self.net(x) * time


@both_ways
@pytest.mark.parametrize("kind", [Learner, WithOtherCall])
@pytest.mark.parametrize("loss", [None, "mse"])
def test_a_train_step_needs_no_call_that_takes_its_batch(kind, loss, run_eagerly):
    model = kind()
    model.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=run_eagerly)
    model.fit(X, Y, verbose=0)
    assert_close(model.get_weights(), [after_a_step()])


def test_a_model_with_no_call_can_be_saved_by_a_callback(tmp_path):
    model, path = Learner(), tmp_path / "a.weights.h5"
    model.compile(keras.optimizers.SGD(0.1))
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    model.fit(X, Y, callbacks=[saver], verbose=0)
    model.set_weights([KERNEL])
    model.load_weights(path)
    assert_close(model.get_weights(), [after_a_step()])


def test_a_layer_that_is_never_used_costs_no_trace_on_each_batch():
    calls = []
    model = Subclassed(dense(), lambda x: calls.append(1) or x)
    model.unused = layers.Dense(1)
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    calls.clear()
    model.train_on_batch(X, Y)
    assert calls == []


@both_ways
@pytest.mark.parametrize("is_scaled", [False, True])
def test_moving_averages_follow_weights_that_thaw_and_freeze(is_scaled, run_eagerly):
    first, last = layers.Dense(3, trainable=False), layers.Dense(2)
    model = keras.Sequential([keras.Input((3,)), first, last])
    optimizer = keras.optimizers.SGD(0.0, use_ema=True, ema_overwrite_frequency=3)
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if is_scaled else optimizer
    model.compile(optimizer, "mse", run_eagerly=run_eagerly)
    before = model.get_weights()
    for first.trainable, last.trainable in [(False, True), (True, True), (True, False)]:
        model.fit(X, Y, epochs=2, verbose=0)
        assert_close(model.get_weights(), before)


def test_an_averaging_optimizer_that_took_no_step_overwrites_nothing():
    model = keras.Sequential([keras.Input((3,)), dense()])
    model.train_step = lambda data: {}
    model.compile(keras.optimizers.SGD(use_ema=True), "mse")
    model.fit(X, Y, verbose=0)
    assert_close(model.get_weights(), [KERNEL])


def interrupt_variable(function, number):
    """Whether Ctrl-C, pressed as the variable of that number is made, came before the end."""
    made = itertools.count()

    def watch(frame, event, _):
        if frame.f_code.co_name == "_initialize" and next(made) == number:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("joins_late", [False, True])
def test_ctrl_c_while_state_is_made_leaves_a_model_that_trains_the_same(joins_late):
    def outcome(number):
        ones = layers.Dense(2, kernel_initializer="ones", trainable=not joins_late)
        model = Subclassed(dense(), ones)
        model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
        if joins_late:
            model.train_on_batch(X, Y)
            ones.trainable = True
        if was_stopped := interrupt_variable(lambda: model.train_on_batch(X, Y), number):
            model.train_on_batch(X, Y)
        return was_stopped, [v.numpy() for v in (*model.variables, *model.optimizer.variables)]

    expected = outcome(-1)[1]
    for number in itertools.count():
        was_stopped, state = outcome(number)
        assert_close(state, expected)
        if not was_stopped:
            break
    assert number >= 6
