"""The gradient of a few filters lays its vectors along the input's channels."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import rabbet
from helpers import normal
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices


@pytest.mark.parametrize(
    ("filters", "strides", "dilation", "border", "columns"),
    [
        (1, 1, 1, (1, 1), 20),
        (3, 1, 1, (0, 0), 20),
        (3, 1, 2, (2, 0), 20),
        (10, 1, 1, (0, 1), 20),
        (11, 1, 1, (1, 1), 11),  # Too many.
        (3, 2, 1, (1, 1), 3),
        (3, 1, 1, (3, 0), 3),  # Some windows see only padding.
    ],
)
@pytest.mark.parametrize("corner", [1, np.inf])
def test_the_gradient_is_the_sum_over_windows(filters, strides, dilation, border, columns, corner):
    def objective(kernel, x, upstream):
        y = nn.conv(x, kernel, strides=strides, dilation=dilation, padding=[border, border])
        return (y * upstream).sum()

    x, reach = normal(3, 21, 17, 20), (2 * dilation + 1, dilation + 1)
    x[0, 0, 0, 0] = corner  # Only some taps read it.
    windows = sliding_window_view(np.pad(x, [(0, 0), border, border, (0, 0)]), reach, (1, 2))
    windows = windows[:, ::strides, ::strides, :, ::dilation, ::dilation]
    arguments = normal(3, 2, 20, filters), x, normal(*windows.shape[:3], filters)
    gradient = rabbet.jit(rabbet.grad(objective), executor="c")
    expected = np.einsum("nhwcij,nhwf->ijcf", windows.astype("float64"), arguments[-1])
    np.testing.assert_allclose(gradient(*arguments), expected, atol=1e-3)
    steps = compile_graph(gradient.graph(*arguments), 0, 0, devices.cpu()).steps
    assert [step.struct.columns for step in steps if step.label == "contract"] == [columns]
