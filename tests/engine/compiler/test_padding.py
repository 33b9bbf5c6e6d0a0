"""A border of zeros becomes the padding of the window after it, where that changes no value."""

import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal
from rabbet import nn
from rabbet.compiler.passes.padding import fold_padding

BORDER = [(0, 0), (0, 1), (4, 2), (0, 0)]


def copies_and_agrees(function, *arrays):
    """Whether a padded copy is left. Eager ops are NumPy's, and are never rewritten."""
    compiled = rabbet.jit(function)
    assert_close(compiled(*arrays), function(*map(rabbet.tensor, arrays)), 1e-5)
    names = {primitive.name for primitive in fold_padding(compiled.graph(*arrays)).primitives}
    return not names.isdisjoint(["unslice", "slice"])


@pytest.mark.parametrize(("op", "filters"), [(nn.conv, 17), (nn.depthwise_conv, 1)])
@pytest.mark.parametrize(
    "options", [{}, {"strides": 2}, {"strides": 3, "padding": "same"}, {"dilation": 2}]
)
def test_no_pass_of_a_convolution_reads_a_padded_copy(executor, op, filters, options):
    def objective(x, kernel):
        y = op(rabbet.pad(x, BORDER), kernel, **options)
        return (y * y).sum(), y

    passes = rabbet.grad(objective, (0, 1), has_aux=True)
    assert not copies_and_agrees(passes, normal(4, 11, 9, 19), normal(3, 3, 19, filters))


@pytest.mark.parametrize("axis", [0, 3])
def test_more_images_or_channels_are_no_border(executor, axis):
    widths = [(1, 0) if i == axis else (0, 0) for i in range(4)]
    x, kernel = normal(2, 5, 5, 3), normal(3, 3, 3 + (axis == 3), 4)
    assert copies_and_agrees(lambda x, k: nn.conv(rabbet.pad(x, widths), k), x, kernel)


@pytest.mark.parametrize(
    ("activation", "width", "is_copied"),
    [
        (nn.relu, 1, False),
        (nn.relu, 3, True),  # Some windows hold only zeros.
        (lambda x: x, 1, True),
        (lambda x: nn.relu(abs(x), ceiling=-1), 1, True),
    ],
)
def test_max_pooling_skips_only_zeros_that_cannot_win(executor, activation, width, is_copied):
    def pool(x):
        widths = [(0, 0), (width, width), (width, width), (0, 0)]
        return nn.max_pool(rabbet.pad(activation(x), widths), 3, strides=2)

    x = normal(2, 7, 8, 5) - 1
    x[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    assert copies_and_agrees(pool, x) == is_copied
