"""A direct convolution reads its input in place, and copies only the pixels beside its padding."""

import numpy as np
import pytest

import rabbet
from helpers import exact
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.ir.dtypes import NUMPY

# The image, the kernel, and for each axis the stride, the dilation and the pads.
CASES = {
    "same": ((3, 37, 41, 3), (3, 3, 3, 20), (1, 1), (1, 1), [(1, 1), (1, 1)]),
    "at the ends only": ((2, 50, 48, 9), (3, 3, 9, 70), (2, 2), (1, 1), [(0, 1), (0, 1)]),
    "at the starts only": ((2, 50, 48, 9), (2, 4, 9, 8), (1, 3), (1, 1), [(1, 0), (2, 0)]),
    "above and below": ((2, 40, 5, 8), (5, 2, 8, 9), (1, 1), (1, 1), [(2, 1), (0, 0)]),
    "left and right": ((5, 1, 90, 8), (1, 4, 8, 9), (1, 1), (1, 2), [(0, 0), (3, 4)]),
    "wider than a window": ((2, 70, 66, 8), (2, 1, 8, 8), (1, 1), (1, 1), [(5, 4), (3, 6)]),
    "dilated": ((1, 80, 75, 17), (3, 3, 17, 16), (1, 1), (2, 2), [(2, 2), (2, 2)]),
    "groups": ((2, 40, 44, 24), (3, 3, 8, 27), (1, 1), (1, 1), [(1, 1), (1, 1)]),
    "few filters": ((8, 64, 60, 19), (3, 3, 19, 3), (1, 1), (1, 1), [(1, 1), (1, 1)]),
    "one channel": ((2, 90, 1), (5, 1, 8), (1,), (2,), [(4, 4)]),
    "one filter": ((2, 40, 42, 8), (3, 1, 8, 1), (1, 1), (1, 1), [(1, 1), (2, 1)]),
    "causal": ((7, 300, 12), (3, 12, 40), (1,), (8,), [(16, 0)]),
}


def small_integers(shape, seed):
    return np.random.default_rng(seed).integers(-1, 2, shape).astype("float64")


def on_numpy(x, kernel, upstream, strides, dilation, pads):
    """The result and both gradients, tap by tap."""
    padded, groups = np.pad(x, [(0, 0), *pads, (0, 0)]), x.shape[-1] // kernel.shape[-2]
    y, dx, dk = map(np.zeros_like, (upstream, padded, kernel))
    channels, filters = (np.split(np.arange(z.shape[-1]), groups) for z in (x, y))
    for tap in np.ndindex(*kernel.shape[:-2]):
        axes = zip(tap, dilation, strides, y.shape[1:])
        at = (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))
        for c, f in zip(channels, filters):
            a, b, g = padded[at][..., c], kernel[tap][:, f], upstream[..., f]
            y[..., f] += a @ b
            dx[at][..., c] += g @ b.T
            dk[tap][:, f] = a.reshape(-1, len(c)).T @ g.reshape(-1, len(f))
    inside = (slice(low, low + size) for (low, _), size in zip(pads, x.shape[1:]))
    return y, dx[:, *inside], dk


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_all_three_passes(case, dtype):
    image, size, strides, dilation, pads = CASES[case]
    x, kernel = small_integers(image, 0), small_integers(size, 1)
    options = {"strides": strides, "dilation": dilation, "padding": pads}
    upstream = small_integers(nn.conv(x, kernel, **options).shape, 2)

    def objective(x, kernel, upstream):
        y = nn.conv(x, kernel, **options)
        return (y * upstream).sum(), y

    passes = rabbet.jit(rabbet.grad(objective, (0, 1), has_aux=True), executor="c")
    gradients, y = passes(*(exact(z.astype(NUMPY[dtype])) for z in (x, kernel, upstream)))
    for actual, expected in zip((y, *gradients), on_numpy(x, kernel, upstream, *CASES[case][2:])):
        np.testing.assert_array_equal(actual, expected.astype(NUMPY[dtype]), strict=True)


def copied_share(image, size, **options):
    """What the steps before the convolution copy, as a share of its input."""
    x, kernel = np.zeros(image, "float32"), np.zeros(size, "float32")
    graph = rabbet.jit(lambda x, kernel: nn.conv(x, kernel, **options)).graph(x, kernel)
    steps = compile_graph(graph, 0, 0, devices.cpu()).steps
    loops = (step for step in steps if step.kernel.source.is_combinable)
    copies = (step for step in loops if step.reads[0].buffer.constant is None)
    return sum(step.writes[0].size for step in copies) / x.size


@pytest.mark.parametrize("case", CASES)
def test_most_of_the_input_is_never_copied(case):
    image, size, strides, dilation, pads = CASES[case]
    assert copied_share(image, size, strides=strides, dilation=dilation, padding=pads) < 1 / 3


@pytest.mark.parametrize(
    ("image", "size"), [((2, 7, 7, 8), (3, 3, 8, 8)), ((1, 50, 50, 50, 2), (3, 3, 3, 2, 8))]
)
def test_small_images_and_volumes_are_copied_whole(image, size):
    assert copied_share(image, size, padding="same") == 1


def test_a_chain_reads_its_input_in_pieces():
    x, kernel, taps = map(small_integers, [(2, 45, 52, 3), (3, 3, 3, 16), (1, 1, 16, 1)], range(3))
    first, second = rabbet.Variable(kernel), rabbet.Variable(np.tile(taps, (2, 2, 1, 1)))
    chained = rabbet.jit(
        lambda x: nn.depthwise_conv(nn.conv(x, first, padding="same"), second), executor="c"
    )
    between = on_numpy(x, kernel, np.zeros((2, 45, 52, 16)), (1, 1), (1, 1), [(1, 1)] * 2)[0]
    windows = np.lib.stride_tricks.sliding_window_view(between, (2, 2), (1, 2))
    np.testing.assert_array_equal(chained(x), windows.sum((-2, -1)) * taps.ravel())
    *_, last = compile_graph(chained.graph(x), 2, 0, devices.cpu()).steps
    assert last.kernel.name == "chain"
    assert len(last.struct.row.pieces) == 5
