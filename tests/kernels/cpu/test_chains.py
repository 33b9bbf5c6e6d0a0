"""A product and a depthwise convolution run as one launch, and plain epilogues in registers."""

from unittest import mock

import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.cpu import chains
from rabbet_kernels.cpu.device import CpuDevice


def launches_and_result(function, x, **target):
    """On this CPU, with other threads or caches."""
    device, load = devices.cpu(), CpuDevice.load
    with (
        mock.patch.object(device, "target", device.target._replace(**target)),
        mock.patch.object(CpuDevice, "load", autospec=True, side_effect=load) as loads,
    ):
        result = np.asarray(rabbet.jit(lambda x: function(x), executor="c")(x))
    return [step for call in loads.call_args_list for step in call.args[1].steps], result


def norm(channels):
    mean, scale, bias = map(rabbet.Variable, normal(3, channels))
    return lambda y: (y - mean.value) * scale.value + bias.value


@pytest.mark.parametrize(("rows", "depth", "columns"), [(131, 67, 301), (7, 500, 19), (2, 5, 16)])
def test_stages_have_the_bits_of_a_separate_loop(rows, depth, columns):
    kernel, normalize = rabbet.Variable(normal(depth, columns)), norm(columns)
    x, residual = normal(rows + 1, depth), normal(rows + 1, columns)
    x[0, 1], x[-1, -1], residual[1, -1] = np.inf, np.nan, -np.inf

    def block(x):
        return nn.relu(residual + normalize(x @ kernel.value))

    launches, staged = launches_and_result(block, x)
    assert [sum(x.epilogue[1].buffer.constant[:-2] >= 0) for x in launches if x.epilogue] == [5]
    with mock.patch.object(CpuDevice, "epilogue_ops", ()):
        assert staged.tobytes() == launches_and_result(block, x)[1].tobytes()
    assert_close(staged, block(rabbet.tensor(x)))


@pytest.mark.parametrize("activation", [nn.relu, nn.sigmoid])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 2), (2, 3)])
def test_a_chain_has_the_bits_of_two_launches_in_any_bands_and_steps(size, stride, activation):
    kernel, taps = rabbet.Variable(normal(2, 1, 5, 83)), rabbet.Variable(normal(size, size, 83, 1))
    normalize, x = norm(83), normal(2, 37, 11, 5)
    x[0, 0, 0, 0], x[-1, -1, -1, -1] = np.inf, np.nan

    def block(x):
        y = activation(normalize(nn.conv(x, kernel.value, padding="same")))
        return activation(nn.depthwise_conv(y, taps.value, strides=stride, padding="same"))

    with mock.patch.object(chains, "_chain", return_value=None):
        _, apart = launches_and_result(block, x)
    assert_close(apart, block(rabbet.tensor(x)))
    for threads, l2_bytes in (1, 1 << 22), (3, 1 << 17), (64, 1):
        launches, chained = launches_and_result(block, x, threads=threads, l2_bytes=l2_bytes)
        assert "chain with epilogue" in [launch.label for launch in launches]
        np.testing.assert_array_equal(chained, apart)


def test_the_image_between_takes_no_memory_unless_another_step_reads_it():
    def block(x, kernel, taps):
        between = nn.relu(nn.conv(x, kernel))
        return nn.depthwise_conv(between, taps), between

    def plan_of(function):
        graph = rabbet.jit(function).graph(normal(1, 10, 9, 4), normal(1, 1, 4, 16), taps)
        return compile_graph(graph, 0, 0, devices.cpu())

    taps = normal(3, 3, 16, 1)
    alone = plan_of(lambda *args: block(*args)[0])
    assert ([step.label for step in alone.steps], alone.arena.nbytes) == (["chain"], 0)
    assert "chain" not in [step.label for step in plan_of(block).steps]
