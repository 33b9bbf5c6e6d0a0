"""An infinity reaches the results that it belongs to, and no spare lane or row makes it NaN."""

import numpy as np
import pytest

import rabbet
from helpers import assert_close, exact, normal
from rabbet import nn


def with_infinities(*shape):
    """At both ends, where vectors and tiles are partial."""
    x = normal(*shape)
    x.flat[[0, -1]] = np.inf, -np.inf
    return x


def assert_agrees_with_float64(function, *arrays):
    with rabbet.device("cpu"):
        expected = function(*(exact(array.astype("float64")) for array in arrays))
    assert_close(rabbet.jit(function)(*arrays), expected, any_dtype=True)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(7, 5, 19), (40, 801, 37), (3, 771, 173), (4099, 131, 3)]
)
def test_products(rows, depth, columns, executor):
    def products(a, b, b_t):
        return a @ b, a @ b_t.T, rabbet.scan(lambda c, _: (c + 1, (a + c) @ b), a * 0 + 1, a[:2])

    a, b = normal(rows, depth), normal(depth, columns)
    b.flat[[0, -1]] = np.inf, -np.inf
    assert_agrees_with_float64(products, a, b, b.T.copy())
    b = normal(depth, columns)
    assert_agrees_with_float64(
        lambda *x: products(*x)[:2], with_infinities(rows, depth), b, b.T.copy()
    )


@pytest.mark.parametrize("per_group", [1, 19])
@pytest.mark.parametrize("strides", [1, 2])
def test_windows_and_the_gradients_of_their_kernels(per_group, strides, executor):
    options = {"strides": strides, "padding": "same"}

    def windows(x, kernel, weights):
        def objective(kernel):
            y = nn.conv(x, kernel, **options)
            return (y * weights).sum(), y

        pools = [pool(x, 3, **options) for pool in (nn.max_pool, nn.average_pool)]
        return rabbet.grad(objective, has_aux=True)(kernel), pools

    arrays = with_infinities(2, 7, 6, 19), normal(3, 3, per_group, 19), normal(19)
    assert_agrees_with_float64(windows, *arrays)
