"""The shape that Keras declares is the shape computed, and what cannot fit is named."""

import itertools
import re

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import oracles
import rabbet
from helpers import assert_close, normal
from rabbet.core import dtypes
from rabbet.core.context import context
from rabbet_kernels.ir.dtypes import FLOAT8, NUMPY


@pytest.mark.parametrize("eager", [False, True])
def test_same_pooling_into_dense(eager, executor):
    pool = layers.AveragePooling2D(2, strides=1, padding="same")
    model = keras.Sequential([keras.Input((28, 28, 3)), pool, layers.Flatten(), layers.Dense(100)])
    model.compile(run_eagerly=eager)
    x, (kernel, bias) = normal(3, 28, 28, 3), model.get_weights()
    pooled = oracles.pool(np.mean, x, (2, 2), (1, 1), "same")
    assert kernel.shape == (2352, 100)
    assert_close(model.predict(x, verbose=0), pooled.reshape(3, -1) @ kernel + bias)


@st.composite
def window_layers(draw):
    kind = draw(
        st.sampled_from(
            [
                "MaxPooling{}D",
                "AveragePooling{}D",
                "Conv{}D",
                "Conv{}DTranspose",
                "DepthwiseConv{}D",
                "SeparableConv{}D",
            ]
        )
    )
    is_separable = kind.startswith(("Depthwise", "Separable"))
    rank = draw(st.integers(1, 2 if is_separable else 3))
    per_axis = st.tuples(*[st.integers(1, 4)] * rank)
    name, size = kind.format(rank), draw(per_axis)
    options = {
        "padding": draw(st.sampled_from(["valid", "same", *["causal"] * (name == "Conv1D")])),
        "data_format": draw(st.sampled_from(["channels_last", "channels_first"])),
        "strides": draw(per_axis),
    }
    if "Conv" in name and draw(st.booleans()):
        options.update(strides=1, dilation_rate=draw(per_axis))
    elif "Transpose" in name and draw(st.booleans()):
        options["output_padding"] = tuple(draw(st.integers(0, s - 1)) for s in options["strides"])
    arguments = (size,) if "Pooling" in name or "Depthwise" in name else (3, size)
    shape = (2, *draw(st.tuples(*[st.integers(1, 11)] * (rank + 1))))
    return name, arguments, options, shape


@settings(max_examples=400)
@given(window_layers())
def test_window_layers_compute_the_shape_that_keras_declares(case):
    name, arguments, options, shape = case
    layer = getattr(layers, name)(*arguments, **options)
    try:
        declared = layer.compute_output_shape(shape)
    except ValueError:
        with pytest.raises(ValueError):
            layer(np.zeros(shape, "float32"))
    else:
        assert layer(np.zeros(shape, "float32")).shape == tuple(declared)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x[:, ::64], (None, None, 4)),
        (lambda x: x[:, :5], (None, None, 4)),
        (lambda x: ops.reshape(x, (ops.shape(x)[0], -1, 13)), (None, None, 13)),
        (lambda x: ops.average_pool(x, 1000), (None, None, 4)),
        (lambda x: x + ops.ones((20, 4))[: ops.shape(x)[1]], (None, None, 4)),
        (lambda x: ops.einsum("nti,ntj->ij", x, x), (4, 4)),
    ],
)
def test_unknown_sizes_are_inferred(function, expected):
    class Custom(layers.Layer):
        def call(self, x):
            return function(x)

    assert Custom()(keras.Input((None, 4))).shape == expected


@pytest.mark.parametrize("eager", [False, True])
def test_a_shape_error_names_the_layer(eager):
    pool = layers.MaxPooling1D(23, name='wide "pool" \n')
    model = keras.Sequential([keras.Input((None, 2)), pool])
    model.compile(run_eagerly=eager)
    assert model.predict_on_batch(normal(1, 23, 2)).shape == (1, 1, 2)
    with pytest.raises(rabbet.ShapeError, match=r'(?s)max_pool in layer .*wide "pool".*23.*19'):
        model.predict_on_batch(normal(1, 19, 2))


@pytest.mark.parametrize("bad", [97, -3])
def test_a_bad_id_names_the_layer(bad, executor):
    model = keras.Sequential(
        [keras.Input((2,), dtype="int32"), layers.Embedding(97, 2, name="words")]
    )
    for run in (model, model.predict_on_batch):
        with pytest.raises(rabbet.BoundsError, match=f"words.*id {bad} .* size 97"):
            run(np.array([[1, bad]]))


def test_tensor_operators_promote_as_keras_does():
    names = [name for name in NUMPY if name not in (*FLOAT8, *dtypes.NARROWED)]
    for a, b in itertools.product(names, [*names, int, float]):
        other = b(1) if isinstance(b, type) else rabbet.ones((), b)
        assert (rabbet.ones((), a) * other).dtype == keras.backend.result_type(a, b), (a, b)


def test_a_name_with_quotes_and_comment_marks_changes_nothing(executor):
    @rabbet.jit
    def lookup(ids):
        with context.using(layer="*/"):  # Keras itself refuses a name with a slash.
            return rabbet.nn.embedding(normal(3, 2), ids) * 2

    name = "a\"'\n*\\ %s {0} #define x ??"
    model = keras.Sequential([keras.Input((2,), dtype="int32"), layers.Embedding(3, 2, name=name)])
    assert_close(model.predict_on_batch(np.eye(2)), model.get_weights()[0][np.eye(2, dtype=int)])
    assert_close(lookup(np.arange(3)), 2 * normal(3, 2))
    for run, expected in ((model.predict_on_batch, name), (lookup, "*/")):
        with pytest.raises(rabbet.BoundsError, match=re.escape(expected)):
            run(3 * np.eye(2))


def test_two_thousand_layers_train_without_deep_recursion():
    x = inputs = keras.Input((2,))
    for layer in [layers.Dense(2), *(layers.Rescaling(1.0, 0.5) for _ in range(1999))]:
        x = layer(x)
    model = keras.Model(inputs, x)
    model.compile("sgd", "mae")
    assert_close(model.train_on_batch(np.zeros((3, 2)), np.zeros((3, 2))), 999.5)
