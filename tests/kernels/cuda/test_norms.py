"""Norms and softmax on a GPU: their values, and the passes and launches that they take."""

import math

import keras
import numpy as np
import pytest

import rabbet
from fuzzing import rows
from fuzzing.common import Dice, pulled_back
from helpers import assert_close, normal
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.ir.dtypes import ITEMSIZE

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]


def launches(function, *specs, device=None):
    with rabbet.device("cpu"):
        graph = rabbet.jit(function).graph(*(np.zeros(*spec) for spec in specs))
    steps = compile_graph(graph, 0, 0, device or devices.gpu(0)).steps
    return [member for step in steps for member in step.members or [step]]


def bytes_per_element(steps, size):
    """Of the arrays that have `size` elements."""
    views = (view for step in steps for view in (*step.reads, *step.writes))
    return sum(ITEMSIZE[v.dtype] for v in views if v.size == size and not v.is_broadcast)


def forward_and_back(function):
    """The gradient that arrives follows from the result through a product, as in a model."""

    def both(*args):
        def loss(*args):
            return (function(*args) @ rabbet.ones((args[0].shape[-1], 2), args[0].dtype)).sum() ** 2

        return rabbet.grad(loss, range(len(args)))(*args)

    return both


def batch_norm_in_training(x, scale, offset):
    wide = x.astype("float32")
    moments = nn.moments(wide, tuple(range(x.ndim - 1)))
    return nn.batch_norm(wide, *moments, scale, offset).astype(x.dtype)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_the_same_results(seed):
    with rabbet.device("cpu"):  # For the eager side.
        rows.check(Dice(seed), executor="cuda")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *[((3, 5, 7), "float32"), ((700, 24), "float16"), ((9, 768), "float16")],
        *[((2, 4100), "float32"), ((1, 1, 577), "float32"), ((1, 2048), "float16")],
    ],
)
def test_layer_norm_and_its_gradients(shape, dtype):
    x, upstream = normal(*shape, dtype=dtype) + 3, normal(*shape, seed=1, dtype=dtype)
    scale, offset = normal(2, shape[-1], seed=2)
    y, grads = rabbet.jit(pulled_back(nn.layer_norm, lambda _: upstream))(x, scale, offset)

    x, upstream, others = x.astype(float), upstream.astype(float), tuple(range(len(shape) - 1))
    factor = (x.var(-1, keepdims=True) + 1e-3) ** -0.5
    unit, inner = (x - x.mean(-1, keepdims=True)) * factor, upstream * scale
    level = inner - inner.mean(-1, keepdims=True) - unit * (inner * unit).mean(-1, keepdims=True)
    tolerance = 1e-3 if dtype == "float16" else 1e-5
    assert_close([y, grads[0]], [unit * scale + offset, level * factor], tolerance)
    assert_close(grads[1:], [(upstream * unit).sum(others), upstream.sum(others)], 1e-5)


def test_a_nan_or_an_infinity_stays_in_its_row():
    x = normal(6, 45)
    x[1, 44], x[2, 0], x[3, :40] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(-1, keepdims=True))
    expected = powers / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(rabbet.jit(nn.softmax)(x), expected, 1e-5)


@pytest.mark.parametrize("function", [nn.layer_norm, nn.rms_norm, nn.softmax, nn.log_softmax])
@pytest.mark.parametrize("rows", [(8, 64), (1, 1)])
def test_rows_are_read_once_in_one_launch(function, rows):
    spec = (*rows, 768), "float16"
    steps = launches(lambda x, y: function(x + y), spec, spec)
    assert (len(steps), bytes_per_element(steps, math.prod(spec[0]))) == (1, 6)


def test_the_checks_of_many_single_rows_still_share_their_launches():
    def count(rows):
        with rabbet.device("cpu"):
            graph = rabbet.jit(check).graph([np.zeros((1, 300), "float32")] * rows)
        return len(compile_graph(graph, 0, 0, devices.gpu(0)).steps)

    def check(rows):
        return rabbet.stack([keras.ops.all(keras.ops.isfinite(row)) for row in rows]).all()

    assert count(12) == count(4)


def test_layer_norms_gradients_take_one_pass():
    def gradients(x, upstream, *parameters):
        return pulled_back(nn.layer_norm, lambda _: upstream)(x, *parameters)[1]

    spec, parameter = ((512, 768), "float16"), ((768,), "float32")
    steps = launches(gradients, spec, spec, parameter, parameter)
    assert bytes_per_element(steps, 512 * 768) == 6


def test_rows_that_are_ruled_out_or_too_long_run_as_separate_loops():
    assert len(launches(nn.softmax, ((4, 50_000), "float32"))) > 1
    plain = devices.gpu(0).without(["rows"])
    assert len(launches(nn.softmax, ((4, 500), "float32"), device=plain)) > 1


def test_batch_norm_and_relu_take_eight_passes_in_float16():
    def layer(*args):
        return nn.relu(batch_norm_in_training(*args))

    shape, parameter = (16, 28, 28, 64), ((64,), "float32")
    steps = launches(forward_and_back(layer), (shape, "float16"), parameter, parameter)
    loops = [step for step in steps if step.work.kernel != "matmul"]
    # The moments read x, and the result is made from it. The gradient's sums read x and the
    # gradient that arrives, and the gradient of x is made from both.
    assert bytes_per_element(loops, math.prod(shape)) == 2 * (1 + 2 + 2 + 3)


def test_gelu_keeps_nothing_but_its_input():
    steps = launches(forward_and_back(nn.gelu), ((512, 3072), "float16"))
    loops = [step for step in steps if step.work.kernel != "matmul"]
    assert bytes_per_element(loops, 512 * 3072) == 2 * (2 + 3)


def test_moments_in_one_pass_lose_nothing_far_from_zero():
    x = normal(8, 12, 13, 6) * np.float32([1, 1, 1e-3, 0, 1, 1])
    x += np.float32([0, 1e5, -300, 0.1, 0, 0])
    x[4, 6, 6, 4] = 1e6  # One of those from which the shift is taken.
    x[..., 5] += 100 * np.arange(8)[:, None, None]

    def moments(x):
        return nn.moments(x, (0, 1, 2))

    assert bytes_per_element(launches(moments, (x.shape, "float32")), x.size) == 4
    mean, variance = rabbet.jit(moments)(x)
    np.testing.assert_allclose(mean, x.mean((0, 1, 2), float), 1e-6, 1e-7)
    np.testing.assert_allclose(variance, x.var((0, 1, 2), float), 2e-6)


def test_moments_in_one_pass_keep_an_infinity_to_its_channel():
    x = np.ones((2048, 4), "float32")
    x[:, 0], x[5, 1], x[:, 3] = np.inf, np.nan, np.resize([2.0**70, -(2.0**70)], 2048)
    mean, variance = rabbet.jit(lambda x: nn.moments(x, 0))(x)
    np.testing.assert_array_equal(mean, [np.inf, np.nan, 1, 0])
    np.testing.assert_array_equal(variance, [np.nan, np.nan, 0, np.inf])


@pytest.mark.parametrize("shape", [(40, 3), (9, 600, 8), (3, 12, 1500)])
@pytest.mark.parametrize("axis", [1, -1])
def test_batch_norm_and_its_gradients_take_four_launches(shape, axis):
    others = tuple(i for i in range(len(shape)) if i != axis % len(shape))

    def both(x, upstream, scale):
        def norm(x, scale):
            return nn.batch_norm(x, *nn.moments(x, others), scale, axis=axis)

        return pulled_back(norm, lambda _: upstream)(x, scale)

    x, upstream, scale = normal(*shape) + 3, normal(*shape, seed=1), normal(shape[axis], seed=2)
    y, grads = rabbet.jit(both)(x, upstream, scale)
    assert len(launches(both, *((a.shape, a.dtype) for a in (x, upstream, scale)))) <= 4

    x, scale = x.astype(float), np.expand_dims(scale, others)
    factor = (x.var(others, keepdims=True) + 1e-3) ** -0.5
    unit = (x - x.mean(others, keepdims=True)) * factor
    along = (upstream * unit).mean(others, keepdims=True)
    level = upstream - upstream.mean(others, float, keepdims=True) - unit * along
    expected = [unit * scale, level * factor * scale, (upstream * unit).sum(others)]
    assert_close([y, *grads], expected, 1e-5)


def test_an_array_is_made_again_for_the_gradient_only_if_memory_is_short(monkeypatch):
    def loss(x, kernel):
        for _ in range(3):
            x = nn.relu(nn.batch_norm(x, *nn.moments(x, 0))) @ kernel
        return (x * x).sum()

    def count():
        return len(launches(rabbet.grad(loss, 1), ((512, 64), "float32"), ((64, 64), "float32")))

    monkeypatch.setattr("rabbet.compiler.recomputation._LONG_WAIT", 1)
    with_ample_memory = count()
    monkeypatch.setattr(devices.gpu(0), "spare_bytes", 512 * 64 * 4)
    assert count() > with_ample_memory
