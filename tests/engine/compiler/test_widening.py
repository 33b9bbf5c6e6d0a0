"""A prediction under mixed precision runs on float32's kernels, and rounds as halves do."""

import numpy as np
import pytest

import rabbet
from fuzzing import harness
from helpers import normal
from rabbet import nn
from rabbet.compiler import preparation
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.ir.dtypes import HALVES, NUMPY

# So few bits that sums are exact, and so many that a half drops some.
FIRST, SECOND = np.round(normal(96, 300) * 2048) / 512, np.sign(normal(300, 96, seed=1)) * 1.0001
BIAS = normal(300, seed=2)


def layers(x, first, second, bias):
    hidden = x @ first.astype(x.dtype) + bias.astype(x.dtype)
    return x + nn.relu(hidden, ceiling=4).round() @ second.astype(x.dtype)


def on_numpy(x, first, half):
    def rounded(y):
        return y.astype(NUMPY[half]).astype("float32")

    hidden = rounded(rounded(x @ rounded(first)) + rounded(BIAS))
    return rounded(x + rounded(hidden.clip(0, 4).round() @ rounded(SECOND)))


def inputs(rows):
    return np.sign(normal(rows, 96, seed=3))


def kernels_of(function, rows, variables=3, updates=0, in_pairs=False):
    graph = rabbet.jit(function).graph(rabbet.tensor(inputs(rows), "bfloat16"))
    with harness.multiplying_pairs(in_pairs):
        plan = compile_graph(graph, variables, updates, devices.cpu())
    return [step.kernel.name for step in plan.steps]


@pytest.fixture
def weights():
    return [rabbet.Variable(x) for x in (FIRST, SECOND, BIAS)]


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("rows", [1, 40, 300])
@pytest.mark.parametrize("in_pairs", [False, True])
def test_each_value_is_rounded_and_new_weights_are_seen(weights, half, rows, in_pairs):
    predict, x = rabbet.jit(lambda x: layers(x, *weights), executor="c"), inputs(rows)
    for first in (FIRST, -FIRST):
        weights[0].assign(first)
        with harness.multiplying_pairs(in_pairs):
            found = predict(rabbet.tensor(x, half))
        assert found.dtype == half
        np.testing.assert_array_equal(found.numpy().astype("float32"), on_numpy(x, first, half))


@pytest.mark.parametrize("rows", [40, 300])
def test_a_call_only_widens_its_input_and_multiplies(weights, rows):
    assert kernels_of(lambda x: layers(x, *weights), rows)[1:] == ["contract"] * 2


def test_a_cpu_that_is_quicker_on_bfloat16_widens_nothing(weights):
    found = kernels_of(lambda x: layers(x, *weights), 300, in_pairs=True)
    assert [name for name in found if "contract" in name] == ["contract_pairs"] * 2


def test_training_a_few_weights_keeps_its_activations_narrow(weights):
    adapter = rabbet.Variable(normal(2, 96))

    def step(x):
        adapter.assign_add(layers(x, *weights).astype("float32").sum(0))

    assert kernels_of(step, 300, variables=4, updates=1).count("contract_halves") == 2


def test_weights_past_the_limit_on_copies_are_read_as_they_are(weights, monkeypatch):
    monkeypatch.setattr(preparation, "MAX_COPIED_BYTES", FIRST.nbytes)
    found = kernels_of(lambda x: layers(x, *weights), 40)
    assert [name for name in found if "contract" in name] == ["contract", "contract_codes"]
