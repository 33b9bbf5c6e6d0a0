"""Layer and RMS norm have gradients of their own, for every shape of parameter that Keras takes."""

import numpy as np
import pytest
from keras import ops

import oracles
from helpers import assert_close, check_gradients, exact, normal

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(
    ("axis", "given", "spread"),
    [
        (2, (4,), (4,)),
        (2, (3, 4), (3, 4)),
        (-1, (2, 1, 4), (2, 1, 4)),
        (1, (3,), (3, 1)),
        ([0, 2], (2, 4), (2, 1, 4)),
    ],
)
def test_layer_normalization(axis, given, spread, executor):
    def function(x, gamma, beta):
        return ops.layer_normalization(x, gamma, beta, axis=axis, epsilon=1e-3)

    shapes = (2, 3, 4), given, given
    x, gamma, beta = arrays = [normal(*s, seed=i, dtype="float64") for i, s in enumerate(shapes)]
    unit = oracles.standardize(x, tuple(np.atleast_1d(axis)))
    assert_close(function(*map(exact, arrays)), unit * gamma.reshape(spread) + beta.reshape(spread))
    check_gradients(function, arrays, executor)


@pytest.mark.parametrize(
    ("shape", "axis", "given"), [((2, 3, 4), [1, 2], (3, 4)), ((3, 4), 0, (4,)), ((3, 1), 1, (4,))]
)
def test_rms_normalization(shape, axis, given, executor):
    def function(x, scale):
        return ops.rms_normalization(x, scale, axis=axis, epsilon=0.1)

    x, scale = arrays = [normal(*s, seed=i, dtype="float64") for i, s in enumerate((shape, given))]
    squares = (x * x).mean(tuple(np.atleast_1d(axis)), keepdims=True)
    assert_close(function(*map(exact, arrays)), x / np.sqrt(squares + 0.1) * scale)
    check_gradients(function, arrays, executor)
