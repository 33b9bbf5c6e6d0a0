"""Behind a maximum, a convolution's gradients skip the zeros, and stay what they were."""

from functools import partial

import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal, run_python
from rabbet import nn
from rabbet.compiler.passes.sparse_gradients import skip_zero_gradients
from rabbet.nn.convolution import sparse_conv_kernel_grad
from rabbet.nn.windows import resolve_window
from rabbet.runtime import devices


def global_maximum(y):
    return nn.relu(y).max(tuple(range(1, y.ndim - 1)))


def pooled(y):
    return nn.max_pool(nn.relu(y), 2)


def gradients(pool, **options):
    return rabbet.grad(lambda x, k: (pool(nn.conv(x, k, **options)) ** 2).sum(), (0, 1))


def skips_zeros(function, *arrays):
    graph = skip_zero_gradients(rabbet.jit(function).graph(*arrays), devices.cpu())
    return {"sparse_conv_input_grad", "sparse_conv_kernel_grad"} <= {
        primitive.name for primitive in graph.primitives
    }


def assert_as_numpy(function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(*map(rabbet.tensor, arrays))
    assert_close(rabbet.jit(function, executor="c")(*arrays), expected, 1e-5)


@pytest.mark.parametrize(
    ("shape", "size", "pool", "options"),
    [
        ((9, 203, 37), (5,), global_maximum, {}),
        ((9, 203, 37), (4,), lambda y: nn.max_pool(rabbet.tanh(y / 40), 50), {"padding": "same"}),
        ((9, 41, 29, 19), (3, 2), global_maximum, {"strides": (2, 1), "padding": "same"}),
        ((5, 9, 11, 13, 7), (2, 3, 2), global_maximum, {"dilation": 2, "padding": "same"}),
        ((9, 17, 13, 37), (3, 3), pooled, {}),
        ((3, 40, 30, 16), (5, 5), pooled, {"padding": "same"}),
    ],
)
def test_the_gradients_are_those_of_numpy(shape, size, pool, options):
    function, arrays = gradients(pool, **options), (normal(*shape), normal(*size, shape[-1], 83))
    assert skips_zeros(function, *arrays)
    assert_as_numpy(function, *arrays)


def test_a_sum_of_millions_of_equal_terms_does_not_drift():
    x, grad = np.full((40, 100_000, 1), 0.1, "float32"), np.ones((40, 100_000, 1), "float32")
    window = resolve_window("conv", (100_000,), (1,), 1, 1, "valid")
    function = partial(sparse_conv_kernel_grad, window=window, groups=1)
    assert_close(rabbet.jit(function, executor="c")(x, grad), np.float32([[[400_000]]]))


def test_the_bits_do_not_depend_on_the_number_of_threads():
    script = """
        import numpy as np, rabbet
        from rabbet import nn

        rng = np.random.default_rng(0)
        arrays = [rng.normal(size=shape) for shape in ((5, 31, 29, 21), (3, 3, 21, 128))]
        gradient = rabbet.grad(lambda x, k: nn.max_pool(nn.conv(x, k), 3).var(), (0, 1))
        print([x.numpy().tobytes() for x in rabbet.jit(gradient, executor="c")(*arrays)])
    """
    assert len({run_python(script, RABBET_NUM_THREADS=n).stdout for n in "127"}) == 1


def test_few_filters_repay_skipping_only_behind_a_wide_maximum():
    arrays = normal(64, 32, 32, 16), normal(3, 3, 16, 8)
    assert not skips_zeros(gradients(pooled), *arrays)
    assert skips_zeros(gradients(global_maximum), *arrays)
    assert_as_numpy(gradients(global_maximum), *arrays)


@pytest.mark.parametrize("tied", [slice(1), slice(None)], ids=["one sample", "every sample"])
def test_ties_share_the_gradient(tied):
    x, kernel = normal(40, 60, 37), normal(5, 37, 83)
    x[tied] = x[tied, :1]
    assert_as_numpy(gradients(global_maximum), np.round(x), np.round(kernel))


@pytest.mark.parametrize("operand", [0, 1], ids=["input", "kernel"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_zero_times_what_is_not_finite_is_still_nan(operand, value):
    arrays = [normal(9, 203, 37), normal(5, 37, 83)]
    arrays[operand][2, 20, 3] = value

    def away_from_the_ends(x, kernel):  # There, a kernel may multiply its padding or skip it.
        dx, dk = gradients(global_maximum)(x, kernel)
        return dx[:, 4:-4], dk

    assert_as_numpy(away_from_the_ends, *arrays)


@pytest.mark.parametrize("pool", [lambda y: nn.max_pool(y, 2), lambda y: nn.relu(y).mean(1)])
def test_other_gradients_are_left_alone(pool):
    assert not skips_zeros(gradients(pool), normal(9, 203, 37), normal(5, 37, 83))
