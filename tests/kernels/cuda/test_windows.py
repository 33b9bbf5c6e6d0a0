"""Convolution and pooling on the GPU, by each of their paths, against the NumPy reference."""

import functools

import numpy as np
import pytest

import oracles
import rabbet
from fuzzing import kernels
from fuzzing.common import Dice, pulled_back, signs
from helpers import assert_close, normal
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.core.primitive import Primitive
from rabbet.runtime import devices
from rabbet_kernels.cuda import launch, sliding, unfolding
from rabbet_kernels.ir.plan import walk

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def check(cases, dtype):
    """All cases are one program, so that the emulator builds once. Returns its steps' labels."""
    arrays = [[rabbet.tensor(normal(*shape), dtype) for shape in shapes] for _, *shapes in cases]

    def program(arrays):
        return [pulled_back(case[0], signs(Dice(0)))(*own) for case, own in zip(cases, arrays)]

    expected = rabbet.jit(program, executor="numpy")(arrays)
    assert_close(rabbet.jit(program)(arrays), expected, TOLERANCES[dtype])
    return labels(program, arrays)


def labels(function, *args):
    plan = compile_graph(rabbet.jit(function).graph(*args), 0, 0, devices.gpu(0))
    return {step.label.rsplit("_", 1)[0] for step in walk(plan.steps)}


def conv(**options):
    return functools.partial(nn.conv, **options)


def depthwise(**options):
    return functools.partial(nn.depthwise_conv, **options)


CONVOLUTIONS = [
    (conv(padding="same"), (2, 6, 5, 8), (3, 3, 8, 16)),
    (conv(padding="same", strides=2), (2, 8, 6, 3), (3, 3, 3, 8)),  # Pads only at the ends.
    (conv(padding=[(3, 3)] * 2, strides=2), (1, 10, 8, 3), (7, 7, 3, 4)),
    (conv(strides=2), (2, 6, 6, 8), (1, 1, 8, 8)),
    (conv(dilation=(2, 1)), (2, 7, 5, 12), (2, 3, 4, 6)),  # In groups.
    (conv(padding="same"), (1, 3, 4, 16), (2, 2, 16, 16)),  # cuDNN's own uneven pads spoil these.
    (conv(padding="causal", strides=2), (2, 4, 16), (2, 16, 16)),
    (conv(padding="causal", dilation=2), (3, 9, 4), (3, 4, 6)),
    (conv(padding="same", strides=(1, 2, 3)), (1, 3, 4, 7, 2), (2, 3, 3, 2, 4)),
    (functools.partial(nn.conv_transpose, strides=3), (2, 3, 2, 8), (2, 4, 6, 8)),
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_convolution_through_cudnn(dtype, gpu):
    found = check(CONVOLUTIONS if dtype == "float32" else CONVOLUTIONS[:2], dtype)
    assert "convolution" in found
    if gpu:  # The fake has engines for all of these. The real library may refuse some.
        assert "unfold" not in found


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_convolution_without_cudnn(dtype, monkeypatch):
    monkeypatch.setattr(unfolding, "MAX_UNFOLDED_BYTES", 7000)  # A few images at a time.
    for name, value in vars(devices.gpu(0).without(["cudnn"])).items():
        monkeypatch.setattr(devices.gpu(0), name, value)
    many = (conv(padding="same"), (7, 5, 5, 4), (3, 2, 2, 6))
    found = check([many, *CONVOLUTIONS] if dtype == "float32" else [many, CONVOLUTIONS[0]], dtype)
    assert {"unfold", "fold"} <= found and "convolution" not in found


def test_a_convolution_whose_last_outputs_no_pool_reads():
    x, kernel = normal(2, 7, 9, 4), normal(3, 3, 4, 8)

    def function(x, kernel):
        return nn.max_pool(nn.conv(x, kernel), 2)

    y = oracles.conv(x, kernel, [1, 1], [1, 1], "valid")
    assert_close(rabbet.jit(function)(x, kernel), oracles.pool(np.max, y, [2, 2], [2, 2], "valid"))
    assert "convolution" in labels(function, x, kernel)


DEPTHWISE = [
    (depthwise(padding="same"), (2, 5, 14, 72), (3, 3, 72, 1)),
    (depthwise(padding="same", strides=2), (2, 7, 9, 8), (3, 3, 8, 1)),
    (depthwise(padding="same", strides=2), (1, 6, 8, 8), (3, 3, 8, 1)),
    (depthwise(padding=[(2, 1), (5, 3)], strides=(3, 2)), (2, 5, 6, 6), (2, 5, 6, 1)),
    (depthwise(padding="causal"), (3, 21, 3), (4, 3, 1)),
    (depthwise(padding="same", dilation=(2, 1, 1)), (1, 4, 3, 5, 8), (2, 2, 3, 8, 1)),
    # These have no strips, and the last has more taps than a block takes.
    (depthwise(padding="same", dilation=2), (2, 6, 7, 8), (3, 3, 8, 1)),
    (depthwise(strides=3), (2, 7, 8, 8), (2, 3, 8, 1)),
    (depthwise(padding="same"), (1, 5, 6, 32), (5, 9, 32, 1)),
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_depthwise_convolution(dtype):
    found = check(DEPTHWISE if dtype == "float32" else DEPTHWISE[:2], dtype)
    assert {"depthwise_conv_in_strips", "depthwise_conv_input_grad_in_strips"} <= found


def test_an_infinite_pixel_reaches_only_the_taps_that_read_it():
    x, kernel = np.ones((1, 5, 4), "float32"), np.ones((3, 4, 1), "float32")
    x[0, -1] = np.inf
    gradient = rabbet.jit(rabbet.grad(lambda k, x: nn.depthwise_conv(x, k).sum()))(kernel, x)
    np.testing.assert_array_equal(gradient[:, 0, 0], [3, 3, np.inf])


def pools(size, **options):
    return [
        functools.partial(pool, size=size, **options) for pool in (nn.max_pool, nn.average_pool)
    ]


POOLS = [
    *((pool, (2, 9, 8, 16)) for pool in pools(3, strides=2, padding="same")),
    *((pool, (2, 3, 7, 8, 3)) for pool in pools((2, 2, 3), strides=(1, 3, 1), ceil_mode=True)),
    *((pool, (1, 18, 17, 4)) for pool in pools(17, strides=1)),  # A tap does not fit in a byte.
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_pooling(dtype):
    check(POOLS if dtype == "float32" else POOLS[:2], dtype)


def test_a_tie_goes_to_the_first_cell_and_nan_beats_all():
    x = np.array([1, 5, 5, 2, np.nan, np.nan, -np.inf, -np.inf, -np.inf], "float32")
    x = np.repeat(x[None, :, None], 4, axis=2)
    gradient = rabbet.jit(rabbet.grad(lambda x: nn.max_pool(x, 3).sum()))(x)
    np.testing.assert_array_equal(gradient[0].T, [[0, 1, 0, 0, 1, 0, 1, 0, 0]] * 4)


def test_wide_indices_and_threads_that_take_several_places(monkeypatch):
    monkeypatch.setattr(sliding, "INDEX_LIMIT", 0)
    monkeypatch.setattr(launch, "MAX_BLOCKS", 1)
    check([DEPTHWISE[0], DEPTHWISE[3], *POOLS[:2], CONVOLUTIONS[1]], "float64")


def test_operands_that_start_between_two_vectors():
    def shifted(function):
        return lambda x, kernel: function(x[1:].reshape(1, 4, 5, 8), kernel)

    cases = [(shifted(depthwise()), (161,), (3, 3, 8, 1)), (shifted(conv()), (161,), (3, 3, 8, 8))]
    check(cases, "float32")


@pytest.mark.parametrize("seed", range(6))
def test_a_random_convolution_or_pooling(seed, monkeypatch):
    monkeypatch.setattr(Primitive, "evaluate", Primitive.run_on_numpy)  # For the eager side.
    kernels.check_op(Dice(seed), kernels.WINDOWS)
