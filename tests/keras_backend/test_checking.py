import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rabbet
import small_workloads
from helpers import normal

X, Y = normal(5, 3), normal(5, 2)


def model_with(layer):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(4, name="first"), layer, layers.Dense(2, name="last")]
    model = keras.Sequential([keras.Input((3,)), *stack])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("workload", [small_workloads.convnet, small_workloads.buckets])
def test_a_sound_model_has_no_problems_and_is_not_changed(workload):
    model, batches = workload()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    model.train_on_batch(*batches[0])
    before = [v.numpy().tobytes() for v in model.variables]
    report = keras_rabbet.check(model, *batches[0])
    assert report.problems == keras_rabbet.check(model, batches[0][0].tolist()).problems == []
    assert all(layer.name in str(report) for layer in model.layers)
    assert [v.numpy().tobytes() for v in model.variables] == before


class Moody(layers.Layer):
    def call(self, x):
        return x + getattr(x, "is_traced", False)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (
            lambda: layers.Lambda(lambda x: x[:, :3], output_shape=(4,), name="odd"),
            ["does not run eagerly", "odd' declares shapes [(5, 4)], but computes [(5, 3)]"],
        ),
        (lambda: layers.Lambda(ops.log, name="odd"), ["odd' is the first to give", "nan at"]),
        (lambda: layers.Lambda(ops.round), ["first/kernel' gets no gradient"]),
        (lambda: layers.Lambda(lambda x: ops.sqrt(x * 0)), ["gradient of", "is not finite"]),
        (lambda: Moody(name="odd"), ["odd' is the first to differ when compiled"]),
    ],
)
def test_a_fault_is_traced_to_its_source(layer, expected):
    problems = " ".join(keras_rabbet.check(model_with(layer()), X, Y).problems)
    assert all(text in problems for text in expected), problems


def test_bad_input_is_blamed_on_the_input():
    report = keras_rabbet.check(model_with(layers.ReLU()), np.where(np.eye(5, 3), np.inf, X))
    assert "first' is given a value that is not finite" in report.problems[0]


def test_names_stay_text():
    report = keras_rabbet.check(model_with(layers.ReLU(name="<b>\n\x1b[2J")), X)
    assert "<b>" not in report._repr_html_() and "&lt;b&gt;" in report._repr_html_()
    assert r"<b>\n\x1b[2J" in str(report)
