import tracemalloc
import warnings
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops
from keras.src.trainers.data_adapters import array_slicing

import oracles
import rabbet
from helpers import assert_close, normal
from rabbet.guards.facts import Edits

X, Y, KERNEL = normal(11, 3), normal(11, 1), normal(3, 1)
QUIET = {"batch_size": 4, "verbose": 0}


@pytest.fixture(params=["eager", "numpy", "c", pytest.param("cuda", marks=pytest.mark.cuda)])
def mode(request, monkeypatch):
    """Options for `compile`. Falling back to eager is an error here."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    monkeypatch.setenv("RABBET_EXECUTOR", request.param.replace("eager", "numpy"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot be compiled")
        yield {"run_eagerly": request.param == "eager"}


def linear(optimizer=None, model_type=keras.Model, **options):
    inputs = keras.Input((3,))
    model = model_type(inputs, layers.Dense(1, use_bias=False)(inputs))
    model.set_weights([KERNEL])
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", **options)
    return model


def slope(kernel, rows, weights=1):
    return 2 * X[rows].T @ (weights * (X[rows] @ kernel - Y[rows])) / len(X[rows])


BATCHES = [slice(0, 4), slice(4, 8), slice(8, 11)]


def after_one_epoch(weights=None):
    kernel = KERNEL
    for rows in BATCHES:
        kernel = kernel - 0.1 * slope(kernel, rows, 1 if weights is None else weights[rows, None])
    return kernel


class Dataset(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return X[BATCHES[index]], Y[BATCHES[index]]


SOURCES = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 4},
    "lists": lambda: {"x": X.tolist(), "y": Y[:, 0].tolist(), "batch_size": 4},
    "generated lists": lambda: {"x": ((X[rows], Y[rows].tolist()) for rows in BATCHES)},
    "tensors": lambda: {"x": ops.array(X), "y": ops.array(Y), "batch_size": 4},
    "pandas": lambda: {
        "x": pd.DataFrame(X.astype("float64")),
        "y": pd.Series(Y[:, 0]),
        "batch_size": 4,
    },
    "generator": lambda: {"x": ((X[rows].astype(">f8"), Y[rows]) for rows in BATCHES)},
    "dataset": lambda: {"x": Dataset()},
    "worker processes": lambda: {"x": Dataset(workers=2, use_multiprocessing=True)},
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_and_predict_from_every_source(source, steps_per_execution, mode):
    model = linear(steps_per_execution=steps_per_execution, **mode)
    model.fit(**SOURCES[source](), shuffle=False, verbose=0)
    assert_close(model.get_weights(), [after_one_epoch()])
    given = {key: value for key, value in SOURCES[source]().items() if key != "y"}
    predictions = model.predict(**given, verbose=0)
    assert type(predictions) is np.ndarray
    assert_close(predictions, X @ after_one_epoch())


@pytest.mark.parametrize("sizes", [(3, 3, 3), (3, 3, 1), (2, 5, 1, 4), (4, 1, 4)])
@pytest.mark.parametrize("is_counted", [True, False])
def test_large_predictions_keep_their_order(sizes, is_counted):
    model = keras.Sequential([keras.Input((100_001,)), layers.ReLU()])
    batches = [normal(size, 100_001, seed=i) for i, size in enumerate(sizes)]
    steps = len(sizes) if is_counted else None
    predictions = model.predict(((x,) for x in batches), steps=steps, verbose=0)
    np.testing.assert_array_equal(predictions, np.maximum(np.concatenate(batches), 0), strict=True)


@pytest.mark.parametrize("batch_size", [2, 32])
@pytest.mark.parametrize("nested", [lambda y: y, lambda y: {"y": y, "more": [-y, y[:, 0]]}])
def test_large_predictions_are_held_once(batch_size, nested):
    given, dense, x = keras.Input((3,)), layers.Dense(5000), normal(645, 3)
    model = keras.Model(given, nested(dense(given)))
    model.predict(x, batch_size, verbose=0)
    tracemalloc.start()
    try:
        predictions = model.predict(x, batch_size, verbose=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.25 * sum(y.nbytes for y in keras.tree.flatten(predictions))
    expected = nested(x @ dense.get_weights()[0])
    keras.tree.map_structure(assert_close, predictions, expected)


def test_sample_weights(mode):
    weights, model = np.arange(11.0) / 5, linear(**mode)
    model.fit(X, Y, sample_weight=weights, shuffle=False, **QUIET)
    assert_close(model.get_weights(), [after_one_epoch(weights)])


def test_class_weights(mode):
    labels, model = (Y > 0).astype("int32"), linear(**mode)
    expected = np.mean(np.where(labels, 3, 0.5) * (X @ KERNEL - labels) ** 2)
    assert_close(model.train_on_batch(X, labels, class_weight={0: 0.5, 1: 3}), expected)


def test_evaluate_counts_a_short_batch_for_its_size(mode):
    model, error = linear(metrics=["mae"], **mode), X @ KERNEL - Y
    expected = [np.mean(error**2), np.mean(abs(error))]
    assert_close(model.evaluate(X, Y, **QUIET), expected)
    assert_close(model.test_on_batch(X, Y), expected)
    assert list(model.evaluate(X, Y, return_dict=True, **QUIET)) == ["loss", "mae"]


def test_validation_callbacks_and_the_progress_bar(mode, capsys):
    model, events = linear(**mode), []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: events.append((batch, type(logs["loss"])))
    )
    freeze = keras.callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch else 0.1)
    stop = keras.callbacks.EarlyStopping(patience=1)
    history = model.fit(
        X, Y, 4, epochs=9, shuffle=False, validation_split=0.25, callbacks=[spy, freeze, stop]
    ).history

    kernel = KERNEL - 0.1 * slope(KERNEL, BATCHES[0])
    kernel = kernel - 0.1 * slope(kernel, BATCHES[1])
    assert_close(history["val_loss"], [np.mean((X[8:] @ kernel - Y[8:]) ** 2)] * 2)
    assert events == [(0, float), (1, float)] * 2
    assert "val_loss" in capsys.readouterr().out


def test_an_overridden_train_step(mode):
    class SignDescent(keras.Model):
        def train_step(self, data):
            x, y = data

            def loss(weights):
                return ops.mean(ops.square(self.stateless_call(weights, [], x)[0] - y))

            (gradient,) = ops.grad(loss)(self.trainable_variables)
            self.optimizer.apply([ops.sign(gradient)], self.trainable_variables)
            return {"steepest": ops.max(ops.abs(gradient))}

    model = linear(model_type=SignDescent, **mode)
    history = model.fit(X, Y, verbose=0).history
    gradient = slope(KERNEL, slice(None))
    assert_close(model.get_weights(), [KERNEL - 0.1 * np.sign(gradient)])
    assert_close(history["steepest"], [abs(gradient).max()])


def test_gradient_accumulation_assigns_inside_cond(mode):
    model = linear(keras.optimizers.SGD(0.1, gradient_accumulation_steps=3), **mode)
    model.fit(X, Y, shuffle=False, **QUIET)
    mean_slope = np.mean([slope(KERNEL, rows) for rows in BATCHES], axis=0)
    assert_close(model.get_weights(), [KERNEL - 0.1 * mean_slope])


def test_cond_honours_a_stateless_scope(executor):
    v = keras.Variable(1.0)

    def function(flag):
        with keras.StatelessScope([(v, 10.0)]) as scope:
            ops.cond(flag, lambda: v.assign_add(5), lambda: v.value)
        return scope.get_current_value(v)

    assert [float(rabbet.jit(function)(np.bool_(flag))) for flag in (True, False)] == [15, 10]
    assert float(v) == 1


def test_regularizers_and_added_losses(mode):
    dense = layers.Dense(1, use_bias=False, kernel_regularizer="l2", activity_regularizer="l1")
    model = keras.Sequential([keras.Input((3,)), dense])
    model.set_weights([KERNEL])
    model.compile("sgd", "mse", **mode)
    out = X @ KERNEL
    expected = np.mean((out - Y) ** 2) + 0.01 * np.sum(KERNEL**2) + 0.01 * np.mean(abs(out))
    assert_close([model.test_on_batch(X, Y), model.train_on_batch(X, Y)], [expected] * 2)
    assert np.isfinite(sum(map(float, model.losses)))


def test_a_failed_step_changes_no_state(mode):
    stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(7)]
    model = keras.Sequential([keras.Input((3,)), *stack])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **mode)
    labels = np.arange(11) % 7
    model.train_on_batch(X, labels)
    state = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    before = [v.numpy().tobytes() for v in state]
    with pytest.raises(rabbet.BoundsError, match="label 70 is out of range for size 7"):
        model.train_on_batch(X, labels + 70)
    assert [v.numpy().tobytes() for v in state] == before


def test_an_empty_batch_is_refused_for_training(mode):
    model = linear(**mode)
    with pytest.raises(ValueError, match="no samples"):
        model.train_on_batch(X[:0], Y[:0])
    assert model.predict_on_batch(X[:0]).shape == (0, 1)


def test_edits_to_a_layer_drop_its_traces():
    scale, dense = layers.Rescaling(2.0), layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.Input((3,)), scale, dense, layers.Dense(1)])
    model.compile("sgd", "mse")
    first = model.predict_on_batch(X)
    scale.scale = 6.0
    assert_close(model.predict_on_batch(X), 3 * first)

    model.train_on_batch(X, Y)
    for owner in (dense, dense.kernel):
        dense.trainable = True
        model.train_on_batch(X, Y)
        owner.trainable, kernel = False, dense.kernel.numpy()
        model.train_on_batch(X, Y)
        np.testing.assert_array_equal(dense.kernel, kernel)


def test_ordinary_use_traces_once_for_each_shape():
    traces = []

    class Counted(keras.Model):
        def train_step(self, data):
            traces.append(len(data[0]))
            return super().train_step(data)

    model = linear(model_type=Counted)
    for _ in range(2):
        model.fit(X, Y, epochs=2, validation_data=(X, Y), **QUIET)
        model.predict(X, verbose=0), model(X), model.set_weights([KERNEL]), linear()
    assert traces == [4, 3]


def test_unseeded_draws_change_every_batch_and_follow_the_global_seed(mode):
    noise = layers.Lambda(lambda x: keras.random.normal(ops.shape(x)), output_shape=(3,))
    model = keras.Sequential([keras.Input((3,)), noise])
    model.compile(**mode)
    draws = []
    for _ in range(2):
        keras.utils.set_random_seed(3)
        draws.append(model.predict(X[:8], **QUIET))
    np.testing.assert_array_equal(*draws)
    assert len(np.unique(draws[0])) == 24


def test_a_layer_that_needs_values_runs_eagerly_after_one_warning():
    peak = layers.Lambda(lambda x: x / float(ops.max(x)), output_shape=(3,), name="peak")
    model = keras.Sequential([keras.Input((3,)), peak])
    with pytest.warns(UserWarning, match="(?s)cannot be compiled.*/peak'") as caught:
        result = model.predict(X, **QUIET)
    assert len(caught) == 1
    assert_close(result, np.vstack([X[rows] / X[rows].max() for rows in BATCHES]))


def test_nested_inputs_and_outputs(mode):
    inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((1,), name="b")}
    model = keras.Model(
        inputs, {"sum": inputs["a"] + inputs["b"], "pair": [inputs["b"] * 2, inputs["a"]]}
    )
    model.compile(**mode)
    assert_close(model.predict({"a": X, "b": Y}, **QUIET), {"sum": X + Y, "pair": [2 * Y, X]})


def test_a_list_is_several_inputs_only_for_a_model_that_has_several():
    a, b = keras.Input((2,)), keras.Input((2,))
    assert keras.Model(a, a * 2).predict_on_batch([[1, 2], [3, 4]]).tolist() == [[2, 4], [6, 8]]
    assert keras.Model([a, b], a + b).predict_on_batch([[[1, 2]], [[3, 4]]]).tolist() == [[4, 6]]


def test_a_stateful_rnn_carries_its_state_between_batches(mode):
    rnn = layers.LSTM(2, stateful=True)
    model, x = keras.Sequential([keras.Input(batch_shape=(2, 3, 3)), rnn]), normal(2, 6, 3)
    model.compile(**mode)
    model.predict_on_batch(x[:, :3])
    assert_close(model.predict_on_batch(x[:, 3:]), oracles.lstm(x, *rnn.get_weights())[1][0])


def test_a_step_is_one_call_into_c(monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "c")
    ids = np.arange(24, dtype="int32").reshape(4, 6) % 5
    stack = [layers.Embedding(5, 4), layers.Conv1D(3, 2), layers.MaxPooling1D(), layers.GRU(2)]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *stack, layers.Dropout(0.1)])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    batch = (ids, ids[:, 0] % 2, None)
    model.train_on_batch(*batch)
    monkeypatch.setattr("rabbet_kernels.reference.run", None)  # Any use of NumPy kernels fails.
    model.train_function([batch])
    assert int(model.optimizer.iterations) == 2


def test_a_repeated_prediction_edits_no_layer_and_converts_its_arrays_once(monkeypatch):
    model, x = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]), np.ones((5, 3))
    first = model.predict(x, batch_size=2, verbose=0)
    convert = mock.Mock(wraps=array_slicing.convert_to_sliceable)
    monkeypatch.setattr(array_slicing, "convert_to_sliceable", convert)
    edits = Edits.count
    np.testing.assert_array_equal(model.predict(x, batch_size=2, verbose=0), first)
    assert (Edits.count, convert.call_count) == (edits, 1)
