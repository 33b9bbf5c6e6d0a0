"""Whichever way one thread reads a model's weights, it sees whole steps of another thread."""

import keras
import numpy as np
import pytest
from keras import layers

from helpers import in_a_thread
from rabbet.core.state import Cell
from rabbet.runtime.jit import Compiled

X = np.ones((4, 8), "float32")


def twins():
    """Two layers that stay equal, so that any mix of two steps shows."""
    given = keras.Input((8,))
    pair = [layers.Dense(8, use_bias=False, kernel_initializer="zeros")(given) for _ in range(2)]
    model = keras.Model(given, layers.concatenate(pair))
    model.compile(keras.optimizers.SGD(1.0), lambda _, guess: keras.ops.sum(guess, -1))
    model.optimizer.build(model.trainable_variables)
    return model


def eager_prediction(model, _):
    model.run_eagerly = True
    return model.predict_on_batch(X)


def saved(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras", compile=False).get_weights()


def saved_weights(model, folder):
    model.save_weights(folder / "model.weights.h5")
    (other := twins()).load_weights(folder / "model.weights.h5")
    return other.get_weights()


READERS = {
    "call": lambda model, _: model(X),
    "run_eagerly": eager_prediction,
    "get_weights": lambda model, _: model.get_weights(),
    "save": saved,
    "save_weights": saved_weights,
}


def between_the_layers(monkeypatch, model, method, job):
    """Once, just before the second kernel is read or assigned, another thread runs `job`."""
    results, original, cell = [], getattr(Cell, method), model.weights[1]._cell

    def pausing(self, *args):
        if self is cell and not results:
            results.append(None)
            results[0] = in_a_thread(job)
        return original(self, *args)

    monkeypatch.setattr(Cell, method, pausing)
    return results


@pytest.mark.parametrize("reader", READERS)
def test_a_step_in_the_middle_of_a_read_does_not_show(reader, monkeypatch, tmp_path):
    model = twins()
    model.train_on_batch(X, X)
    steps = between_the_layers(monkeypatch, model, "read", lambda: model.train_on_batch(X, X))
    assert np.ptp(np.array(READERS[reader](model, tmp_path))) == 0
    assert steps and np.all(np.array(model.get_weights()) == -2)


def load(model, folder):
    (other := twins()).set_weights([np.ones((8, 8))] * 2)
    other.save_weights(folder / "new.weights.h5")
    model.load_weights(folder / "new.weights.h5")


WRITERS = {
    "set_weights": lambda model, _: model.set_weights([np.ones((8, 8))] * 2),
    "load_weights": load,
    "apply": lambda model, _: model.optimizer.apply([-keras.ops.ones((8, 8))] * 2),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_request_in_the_middle_of_a_write_gets_the_old_weights(writer, monkeypatch, tmp_path):
    model = twins()
    seen = between_the_layers(monkeypatch, model, "assign", lambda: model.predict_on_batch(X))
    WRITERS[writer](model, tmp_path)
    np.testing.assert_array_equal(seen, np.zeros((1, 4, 16)))
    np.testing.assert_array_equal(model.predict_on_batch(X), np.full((4, 16), 8))


def test_a_failed_set_weights_changes_none():
    model = twins()
    with pytest.raises(ValueError, match="not compatible"):
        model.set_weights([np.ones((8, 8)), np.ones((8, 7))])
    assert not np.any(model.get_weights())


def test_a_repeated_request_follows_every_change_and_owns_its_result(executor):
    model = keras.Sequential([keras.Input((8,)), layers.Dense(2), layers.Rescaling(2.0)])
    model.set_weights([np.ones((8, 2)), np.zeros(2)])

    def answers(x):
        results = [model.predict_on_batch(x) for _ in range(3)]
        results[1] += 1
        assert all(type(y) is np.ndarray for y in results)
        return {*results[0].ravel(), *results[2].ravel()}

    strided = np.ones((4, 16), "float32")[:, ::2]
    assert answers(X) == answers(strided) == answers(X.astype(">f4")) == answers(X[:1]) == {16}
    model.layers[1].scale = 3.0
    assert answers(X) == {24}
    model.weights[1].assign(np.ones(2))
    assert answers(X) == {27}
    calls, model.run_eagerly = [], True
    model.layers[1].call = lambda x: calls.append(1) or x
    assert answers(X) == {9} and len(calls) == 3


def test_a_repeated_request_takes_the_shortcut(monkeypatch):
    model = twins()
    expected = model.predict_on_batch(X)
    monkeypatch.delattr(Compiled, "__call__")
    np.testing.assert_array_equal(model.predict_on_batch(X), expected)
