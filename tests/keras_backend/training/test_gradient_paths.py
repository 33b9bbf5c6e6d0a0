"""Gradients that would vanish, or go the wrong way, through outside code or an assignment."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import rabbet
from helpers import assert_close, normal

X, Y, KERNEL = normal(6, 3), normal(6, 2), normal(3, 2)
both_ways = pytest.mark.parametrize("run_eagerly", [False, True])
both_transforms = pytest.mark.parametrize("wrap", [rabbet.jit, lambda function: function])


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "numpy")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*cannot be compiled")
        yield


def model_with(function=None, loss="mse", **options):
    stack = [keras.Input((3,)), layers.Dense(2, use_bias=False)]
    stack += [layers.Lambda(function, output_shape=(2,), name="mine")] if function else []
    model = keras.Sequential(stack)
    model.set_weights([KERNEL])
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


def plain_step(kernel=KERNEL):
    return kernel - 0.1 * X.T @ (X @ kernel - Y) * 2 / Y.size


def in_numpy(y, p):
    return np.mean(np.square(y - p), -1)


LOSSES = {
    "in_numpy": in_numpy,
    "lambda": lambda y, p: float(ops.mean((y - p) ** 2)),
    "listed": keras.src.losses.LossFunctionWrapper(lambda y, p: (y - p).tolist(), name="listed"),
}


@both_ways
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_outside_rabbet_is_named_on_every_try(name, run_eagerly):
    model = model_with(loss=LOSSES[name], run_eagerly=run_eagerly)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"loss '{name}'.* no gradient"):
            model.fit(X, Y, verbose=0)
    assert int(model.optimizer.iterations) == 0


@both_ways
@pytest.mark.parametrize("function", [np.tanh, lambda x: ops.array(x.numpy()) * 2])
def test_a_layer_that_would_freeze_those_below_is_named(function, run_eagerly):
    model = model_with(function, run_eagerly=run_eagerly)
    model.add(layers.Dense(2))
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"/mine'.* 1 of the 3 weights"):
        model.train_on_batch(X, Y)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize("wrap", [keras.remat, lambda function: function])
def test_a_gradient_that_is_lost_in_part_warns(wrap):
    with pytest.warns(UserWarning, match=r"/mine'.*leaves out"):
        model_with(wrap(lambda x: x + np.tanh(x * 2))).train_on_batch(X, Y)


@ops.custom_gradient
def copied_in_numpy(x):
    return np.array(x), lambda upstream: upstream


HARMLESS = {
    "logging": lambda x: (np.histogram(x), float(x.mean()), str(x)) and x,
    "a logged number, then a table": lambda x: (float(x.mean()), x * np.ones(2))[1],
    "branching": lambda x: x if abs(x).sum() > 0 else -x,
    "indices": lambda x: x[np.argsort(np.argsort(np.zeros_like(x[:, 0]), kind="stable"))],
    "stopped": lambda x: x + 0 * np.tanh(ops.stop_gradient(x)),
    "custom": copied_in_numpy,
}


@pytest.mark.parametrize("use", HARMLESS)
def test_harmless_uses_of_numpy_train_quietly(use):
    model = model_with(HARMLESS[use], metrics=[in_numpy])
    _, metric = model.train_on_batch(X, Y)
    assert_close([metric, *model.get_weights()], [np.mean((X @ KERNEL - Y) ** 2), plain_step()])


def test_a_skipped_weight_gets_a_quiet_zero_even_if_it_is_logged():
    used, skipped = rabbet.Variable(2.0), rabbet.Variable([3.0])

    def loss(_):
        np.asarray(skipped * 2)
        return used * used

    assert_close(rabbet.grad(loss)([used, skipped]), [4, np.zeros(1)])
    assert_close(rabbet.grad(lambda _: used * used)([skipped]), [np.zeros(1)])


@both_transforms
@pytest.mark.parametrize("grad", [rabbet.grad, ops.grad])
def test_the_gradient_of_something_already_computed_warns(grad, wrap):
    model = model_with()

    def by_features(x):
        scores = model(x)
        return grad(lambda _: scores[0, 1])(x)

    def by_weights(x):
        scores = model(x)
        return grad(lambda _: scores.sum())(model.trainable_weights)

    for function in (by_features, by_weights):
        with pytest.warns(UserWarning, match="never used the arguments"):
            wrap(function)(X)


def test_a_true_zero_is_quiet():
    assert rabbet.grad(rabbet.grad(lambda x: 3 * x))(1.0) == 0
    assert rabbet.grad(lambda x: (x > 0) * 1.0)(1.0) == 0


ASSIGNS = {
    "plainly": lambda assign: assign(),
    "in a branch": lambda assign: ops.cond(ops.sum(assign.x) < 1e9, assign, lambda: None),
    "in a loop": lambda assign: ops.fori_loop(0, 1, lambda i, c: assign() or c, 0),
    "rematerialized": lambda assign: keras.remat(assign)(),
}


@both_ways
@pytest.mark.parametrize("where", ASSIGNS)
def test_a_weight_is_differentiated_at_the_value_that_call_assigns(where, run_eagerly):
    class Halved(layers.Dense):
        def call(self, x, training=False):
            def assign():
                self.kernel.assign(self.kernel / 2)

            if training:
                assign.x = x
                ASSIGNS[where](assign)
            return super().call(x)

    model = keras.Sequential([keras.Input((3,)), Halved(2, use_bias=False)])
    model.set_weights([KERNEL])
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=run_eagerly)
    model.train_on_batch(X, Y)
    assert_close(model.get_weights(), [plain_step(KERNEL / 2)])


@both_ways
def test_spectral_normalization_steps_from_the_normalized_kernel(run_eagerly):
    dense = layers.Dense(2, use_bias=False)
    model = keras.Sequential([keras.Input((3,)), layers.SpectralNormalization(dense, 50)])
    dense.kernel.assign(KERNEL)
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=run_eagerly)
    model.train_on_batch(X, Y)
    assert_close(dense.kernel.numpy(), plain_step(KERNEL / np.linalg.norm(KERNEL, 2)), 1e-4)


@both_transforms
def test_reads_on_both_sides_of_an_assignment_add_up_and_state_passes_nothing(wrap):
    weight, state = rabbet.Variable(3.0), rabbet.Variable(0.0)

    def loss(_):
        before = weight**2
        weight.assign(weight * 5)
        state.assign(weight * 7)
        return before + weight**2 + state

    assert wrap(lambda: rabbet.grad(loss)(weight))() == 2 * 3 + 2 * 15


class Steered(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones")
        self.frozen = self.add_weight(shape=(), initializer="ones", trainable=False)

    @ops.custom_gradient
    def call(self, x):
        def backward(upstream, variables=None):
            assert [id(v) for v in variables] == [id(self.gain)]
            return -upstream, [ops.sum(upstream) * 0 + 7]

        return x * self.gain * self.frozen, backward


@both_ways
def test_a_custom_gradient_on_a_method_gives_its_variables_theirs(run_eagerly):
    model = model_with(run_eagerly=run_eagerly)
    model.add(steered := Steered())
    model.train_on_batch(X, Y)
    assert_close([model.weights[0], steered.gain], [2 * KERNEL - plain_step(), 0.3])


def test_a_custom_gradient_that_forgets_its_weights_warns():
    weight = rabbet.Variable(2.0)
    scaled = rabbet.custom_gradient(lambda x: (x * weight, lambda upstream: upstream))
    with pytest.warns(UserWarning, match="variables=None"):
        rabbet.grad(lambda _: scaled(1.0))(weight)


BACKWARDS = [
    lambda upstream: 2 * upstream[0] + 3 * upstream[1],
    lambda first, second: 2 * first + 3 * second,
    lambda *args, upstream: args[0] * upstream[0] + 3 * upstream[1],
]


@pytest.mark.parametrize("backward", BACKWARDS)
def test_a_backward_function_may_follow_any_backends_convention(backward):
    pair = ops.custom_gradient(lambda x: ((x * 1, x * 1), backward))
    assert rabbet.grad(lambda x: pair(x)[0] + 10 * pair(x)[1])(2.0) == 32
