"""After any edit, a compiled step does what an eager one does, with no needless trace."""

import threading
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import rabbet
from helpers import assert_close, normal

X, Y = normal(6, 3), normal(6, 3, seed=1)


@pytest.fixture(autouse=True)
def always_compiled(monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "numpy")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(cannot be compiled|traced again)")
        yield


class Tunable(layers.Layer):
    gain = 1.0

    def __init__(self, calls=None):
        super().__init__()
        self.table, self.options, self._steps = np.ones(3), {"shift": 0.0}, [1.0]
        self.note = [].append if calls is None else calls.append

    def build(self, shape):
        self.power = 1

    def call(self, x):
        self.note(1)
        return x**self.power * self.gain * self.table * sum(self._steps) + self.options["shift"]


class Rig:
    """A model with one of everything that a user may edit."""

    def __init__(self, run_eagerly):
        keras.utils.set_random_seed(0)
        self.tunable, self.hidden = Tunable(), layers.Rescaling(1.0)
        self.dense = layers.Dense(3, kernel_regularizer="l2", kernel_constraint="max_norm")
        self.rescaling, self.class_weights = layers.Rescaling(np.ones(3)), np.ones(3)
        closure = layers.Lambda(lambda x: self.hidden(x), output_shape=(3,))
        stack = [self.dense, self.tunable, closure, self.rescaling, layers.Dense(3)]
        self.model = keras.Sequential([keras.Input((3,)), *stack])
        self.schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.9)
        self.optimizer = keras.optimizers.Adam(self.schedule)
        self.loss, self.metric = keras.losses.MeanSquaredError(), keras.metrics.BinaryAccuracy()
        self.model.compile(
            self.optimizer,
            self.loss,
            metrics=[self.metric, lambda y, p: ops.sum(abs(y - p) * self.class_weights, -1)],
            run_eagerly=run_eagerly,
        )

    def use(self):
        model = self.model
        logs = model.fit(X, Y, verbose=0, shuffle=False).history
        scores = model.evaluate(X, Y > 0, verbose=0)
        return [*(v[0] for v in logs.values()), *scores, model.predict(X, verbose=0)]


EDITS = {
    "a default overridden": lambda r: setattr(r.tunable, "gain", 3.0),
    "what build has set": lambda r: setattr(r.tunable, "power", 2),
    "an array": lambda r: r.tunable.table.fill(2),
    "a built-in layer's array": lambda r: r.rescaling.scale.fill(2),
    "a dict's item": lambda r: r.tunable.options.update({"shift": 1.0}),
    "a private list": lambda r: r.tunable._steps.append(1.0),
    "a layer in a closure": lambda r: setattr(r.hidden, "scale", 3.0),
    "an activation": lambda r: setattr(r.dense, "activation", ops.tanh),
    "a method": lambda r: setattr(r.dense, "call", lambda x, training=None: x),
    "a frozen weight": lambda r: setattr(r.dense.kernel, "trainable", False),
    "a regularizer": lambda r: setattr(r.dense.kernel_regularizer, "l2", 1.0),
    "a constraint": lambda r: setattr(r.dense.kernel_constraint, "max_value", 0.1),
    "the optimizer": lambda r: setattr(r.optimizer, "epsilon", 1.0),
    "the schedule": lambda r: setattr(r.schedule, "decay_rate", 0.1),
    "the loss": lambda r: setattr(r.loss, "reduction", "sum"),
    "a metric": lambda r: r.metric._fn_kwargs.update({"threshold": -5.0}),
    "a metric's closure": lambda r: r.class_weights.fill(3),
    "a new layer": lambda r: r.model.add(layers.Rescaling(2.0)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_has_the_same_effect_compiled(edit):
    def results(run_eagerly, change):
        rig = Rig(run_eagerly)
        rig.use()
        change(rig)
        return rig.use()

    expected = results(True, EDITS[edit])
    assert_close(results(False, EDITS[edit]), expected, 1e-4)
    assert not all(map(np.allclose, expected, results(True, id)))


def test_a_jitted_function_sees_its_model_frozen():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1), layers.Dense(1)])
    count = rabbet.jit(lambda: rabbet.tensor(len(model.trainable_weights)))
    assert count() == 4
    model.layers[0].trainable = False
    assert count() == 2


def test_a_functional_models_arrays_and_operations_are_guarded():
    class Gain(keras.Operation):
        gain = 1.0

        def call(self, x):
            return x * self.gain

    x, table, operation = keras.Input((3,)), np.ones(3, "float32"), Gain()
    model = keras.Model(x, operation(x * table))
    assert_close(model.predict_on_batch(X), X)
    table *= 2
    assert_close(model.predict_on_batch(X), 2 * X)
    operation.gain = 3.0
    assert_close(model.predict_on_batch(X), 6 * X)


def test_keras_settings_are_guarded(monkeypatch):
    floor = layers.Lambda(lambda x: x * 0 + keras.config.epsilon())
    model = keras.Sequential([keras.Input((3,)), floor])
    model.predict_on_batch(X)
    monkeypatch.setattr("keras.src.backend.config._EPSILON", 0.5)
    assert model.predict_on_batch(X)[0, 0] == 0.5


def test_a_callback_that_fills_a_large_array_is_heeded_at_once():
    table, seen = np.zeros(500_000), []
    model = keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: x * 0 + table[-1])])

    class Filler(keras.callbacks.Callback):
        def on_predict_batch_begin(self, batch, logs=None):
            table[-1] = batch + 1

    for callbacks in ([Filler()], [], []):
        seen.append(model.predict(X, 2, verbose=0, callbacks=callbacks)[::2, 0].tolist())
        table[-1] += 10
    assert seen == [[1, 2, 3], [13] * 3, [23] * 3]


def test_a_gan_that_toggles_trainable_is_traced_once_for_each_state():
    calls = []
    critic = keras.Sequential([keras.Input((3,)), layers.Dense(3), Tunable(calls)])
    gan = keras.Sequential([keras.Input((3,)), layers.Dense(3), critic])
    critic.compile("sgd", "mse"), gan.compile("sgd", "mse")
    for iteration in range(4):
        calls.clear()
        critic.trainable = True
        critic.train_on_batch(X, Y)
        critic.trainable, before = False, critic.get_weights()
        gan.train_on_batch(X, Y)
        assert_close(critic.get_weights(), before, 0)
        assert bool(calls) == (iteration == 0)


def test_attributes_that_nothing_reads_cost_no_trace():
    calls = []
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3), tunable := Tunable(calls)])
    model.compile("sgd", "mse")

    def scribble(batch, logs):
        model.last = tunable.last = model.optimizer.last = tunable.options["last"] = logs["loss"]

    spy = keras.callbacks.LambdaCallback(on_train_batch_end=scribble)
    model.fit(X, Y, 2, verbose=0)
    calls.clear()
    model.fit(X, Y, 2, epochs=3, callbacks=[spy], verbose=0)
    assert calls == []


def test_150_lengths_in_turn_are_traced_once_each():
    calls = []
    model = keras.Sequential([keras.Input((None, 3)), Tunable(calls)])
    calls.clear()
    for length in [*range(150)] * 2:
        model.predict_on_batch(np.ones((1, length, 3)))
    assert len(calls) == 150


def test_a_step_is_compiled_again_once_it_can_be():
    class Inspected(Tunable):
        is_verbose = True

        def call(self, x):
            if self.is_verbose and len(x) > 2:
                self.peak = float(ops.max(x))
            return super().call(x)

    calls = []
    model = keras.Sequential([layer := Inspected(calls)])
    layer.compute_output_shape = lambda shape: shape

    def python_runs(x):
        model.predict_on_batch(x)
        calls.clear()
        assert_close(model.predict_on_batch(x), x)
        return len(calls)

    with pytest.warns(UserWarning, match="cannot be compiled"):
        assert python_runs(X) == 1
    assert python_runs(X[:2]) == 0
    layer.is_verbose = False
    assert python_runs(X) == 0


class Interrupted(layers.Layer):
    """Lets another thread run in the middle of the next training step."""

    visits = ()

    def call(self, x, training=False):
        self.kept = x
        if training and self.visits:
            thread = threading.Thread(target=next(self.visits, int))
            thread.start()
            thread.join()
        return self.kept


@pytest.mark.parametrize("visit", ["predict_on_batch", "__call__", "test_on_batch"])
def test_another_threads_call_during_a_trace_leaves_no_mark(visit):
    dense = layers.Dense(3, kernel_initializer="identity", activity_regularizer="l2")
    model = keras.Sequential([keras.Input((3,)), dense, pause := Interrupted()])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    given = [5 * Y] * (2 if visit == "test_on_batch" else 1)
    pause.visits = iter([lambda: getattr(model, visit)(*given)])
    model.train_on_batch(X, Y)
    expected = np.mean((X - Y) ** 2) + 0.01 * np.sum(X**2) / len(X)
    assert_close(model.train_on_batch(X, Y), expected)
