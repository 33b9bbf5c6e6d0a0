"""The declared shape, the computed shape and a plain loop agree, for every convention."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oracles
import rabbet
from helpers import assert_close, normal
from rabbet import nn

# The tests' eager runs are on NumPy already.
on_devices = pytest.mark.parametrize(
    "executor", ["c", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


@st.composite
def geometries(draw, pooling):
    rank = draw(st.integers(1, 3))

    def per_axis(high):
        return draw(st.lists(st.integers(1, high), min_size=rank, max_size=rank))

    lengths, size = per_axis((14, 8, 5)[rank - 1]), per_axis((5, 4, 3)[rank - 1])
    pairs = st.tuples(*(st.tuples(*[st.integers(0, k - 1 if pooling else 3)] * 2) for k in size))
    padding = draw(st.sampled_from(["valid", "same", "causal"]) | pairs)
    options = {"strides": per_axis(4), "padding": padding}
    if pooling:
        options["ceil_mode"] = draw(st.booleans()) and padding not in ("same", "causal")
    else:
        options["dilation"] = per_axis(3)
    return lengths, size, options


data_formats = st.sampled_from(["channels_last", "channels_first"])


def laid_out(x, data_format):
    return np.moveaxis(x, -1, 1) if data_format == "channels_first" else x


def check_window_op(function, inputs, expected):
    if 0 in expected.shape:
        with pytest.raises(rabbet.ShapeError):
            function(*inputs)
        return
    upstream = normal(*expected.shape, seed=5)

    def objective(*args):
        y = function(*args)
        return (y * upstream).sum(), y

    both = rabbet.grad(objective, range(len(inputs)), has_aux=True)
    declared = rabbet.jit(function).graph(*inputs).outputs[0].shape
    assert declared == expected.shape
    eager_grads, eager = both(*inputs)
    grads, compiled = rabbet.jit(both)(*inputs)
    assert_close([eager, compiled], [expected, expected])
    assert_close(grads, eager_grads)
    # Each op scales with each input, so by Euler's theorem <gradient, input> is the objective.
    for grad, x in zip(grads, inputs):
        scale = np.abs(expected * upstream).sum() + 1e-3
        assert abs((np.asarray(grad) * x).sum() - (expected * upstream).sum()) < 1e-5 * scale


@on_devices
@settings(max_examples=150)
@given(geometries(pooling=True), st.booleans(), st.sampled_from([1, 3, 8, 19]), data_formats)
def test_pooling(executor, geometry, is_max, channels, data_format):
    lengths, size, options = geometry
    x = normal(2, *lengths, channels)
    pool, reduce = (nn.max_pool, np.max) if is_max else (nn.average_pool, np.mean)
    check_window_op(
        lambda x: pool(x, size, data_format=data_format, **options),
        [laid_out(x, data_format)],
        laid_out(oracles.pool(reduce, x, size, **options), data_format),
    )


# (groups, channels per group, filters per group)
channel_layouts = st.sampled_from(
    [(1, 1, 5), (1, 3, 17), (1, 9, 2), (2, 2, 3), (11, 1, 1), (3, 1, 2)]
)


@on_devices
@settings(max_examples=150)
@given(geometries(pooling=False), channel_layouts, data_formats)
def test_convolution(executor, geometry, channels, data_format):
    (lengths, size, options), (groups, inputs, filters) = geometry, channels
    x, kernel = normal(2, *lengths, groups * inputs), normal(*size, inputs, groups * filters)
    check_window_op(
        lambda x, kernel: nn.conv(x, kernel, data_format=data_format, **options),
        [laid_out(x, data_format), kernel],
        laid_out(oracles.conv(x, kernel, **options), data_format),
    )


@on_devices
@settings(max_examples=80)
@given(geometries(pooling=False), st.booleans(), data_formats)
def test_transposed_convolution(executor, geometry, is_same, data_format):
    lengths, size, options = geometry
    options["padding"] = "same" if is_same else "valid"
    x, kernel = normal(2, *lengths, 3), normal(*size, 2, 3)
    expected = oracles.conv_transpose_uncropped(x, kernel, options["strides"], options["dilation"])
    for axis, (length, stride) in enumerate(zip(lengths, options["strides"]), start=1):
        surplus = expected.shape[axis] - length * stride
        widths = [(0, max(-surplus, 0) * (i == axis)) for i in range(x.ndim)]
        expected = np.pad(expected, widths)
        if is_same:
            expected = expected.take(max(surplus, 0) // 2 + np.arange(length * stride), axis)
    check_window_op(
        lambda x, kernel: nn.conv_transpose(x, kernel, data_format=data_format, **options),
        [laid_out(x, data_format), kernel],
        laid_out(expected, data_format),
    )


def test_same_pooling_keeps_its_size_and_feeds_a_dense_layer(executor):
    def model(x, kernel):
        return nn.average_pool(x, 2, strides=1, padding="same").reshape(len(x), -1) @ kernel

    x, kernel = normal(4, 28, 28, 3), normal(2352, 10)
    pooled = oracles.pool(np.mean, x, (2, 2), (1, 1), "same")
    assert_close(rabbet.jit(model)(x, kernel), pooled.reshape(4, 2352) @ kernel)


def test_the_first_of_tied_maxima_takes_the_gradient(executor):
    gradient = rabbet.jit(rabbet.grad(lambda x: nn.max_pool(x, 2, strides=1).sum()))
    x = np.array([1, 1, 1, 0, 2, 2], "float32").reshape(1, 6, 1)
    assert gradient(x).reshape(-1).tolist() == [1, 1, 1, 0, 2, 0]


def test_max_pool_passes_nan_on(executor):
    x = np.array([np.nan, 1, 2, np.nan, -np.inf, -np.inf], "float32").reshape(1, 6, 1)
    pooled = rabbet.jit(lambda x: nn.max_pool(x, 2))(x)
    np.testing.assert_array_equal(pooled.reshape(-1), [np.nan, np.nan, -np.inf])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 9}, r"spans 9 cells.*only 5"),
        ({"size": 2, "strides": 0}, "strides"),
        ({"size": (2, 2)}, "size"),
        ({"size": 2, "padding": "full"}, "'full'"),
        ({"size": 2, "padding": -1}, "pads"),
        ({"size": 2, "strides": 1, "padding": 2}, "nothing but padding"),
    ],
)
def test_impossible_windows_are_refused(options, message):
    with pytest.raises(rabbet.ShapeError, match=message):
        nn.average_pool(normal(1, 5, 2), **options)
