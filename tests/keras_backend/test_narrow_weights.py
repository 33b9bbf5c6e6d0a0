"""Compiled products read Keras's quantized weights as stored, and agree with its eager code."""

import itertools
import math

import numpy as np
import pytest

import rabbet
from fuzzing.harness import counting_launches
from helpers import assert_close, normal
from quantized_layers import KINDS, MODES, can_be, quantized_layer
from rabbet.compiler.pipeline import rewrite_graph
from rabbet.runtime import devices

FORMS = [form for form in itertools.product(KINDS, MODES) if can_be(*form)]


@pytest.fixture
def any_product(monkeypatch):
    """The CPU claims every product, and hands it to its definition in NumPy."""
    monkeypatch.setattr(devices.cpu(), "multiplies_narrow", lambda problem: True)
    monkeypatch.delitem(devices.cpu().kernels, "narrow_matmul")


def check(function, x, weights, tolerance):
    compiled = rabbet.jit(function, executor="c")
    graph = rewrite_graph(compiled.graph(x), 0, devices.cpu())
    views = "reshape", "transpose", "broadcast_to"
    computed = [y for node in graph.nodes if node.primitive.name not in views for y in node.outputs]
    assert max(math.prod(y.shape) for y in computed) < weights // 2
    assert_close(compiled(x), function(x), tolerance)


@pytest.mark.parametrize(("kind", "mode"), FORMS)
def test_no_weight_is_widened(kind, mode, any_product):
    depth = 75 if "tied" in kind else 80
    _, product = quantized_layer(kind, mode, "float32", depth, 44 if kind == "ndh" else 43)
    check(product, rabbet.tensor(normal(1, 3, depth)), depth * 43, 1e-5)


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_float16"])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("dense", None), ("tied", None), ("heads", "int4"), ("tied", "int4/32"), ("ndh", "awq/4/32")],
)
def test_no_weight_is_widened_in_halves(kind, mode, policy, any_product):
    _, product = quantized_layer(kind, mode, policy, 80, 44)
    check(product, rabbet.tensor(normal(1, 3, 80)), 80 * 44, 1e-2)


def test_heads_that_come_first_are_not_copied_into_a_matrix(any_product):
    _, product = quantized_layer("ndh", None, "float32", 80, 44)
    x = rabbet.tensor(normal(1, 3, 80))
    compiled = rabbet.jit(product, executor="c")
    assert "narrow_matmul" in str(rewrite_graph(compiled.graph(x), 0, devices.cpu()))
    assert_close(compiled(x), product(x))


@pytest.mark.parametrize("mode", ["int8", "int4", "int4/32"])
@pytest.mark.parametrize("kind", ["dense", "heads", "ndh"])
def test_a_gradient_under_lora_widens_no_weight(kind, mode, any_product):
    layer, product = quantized_layer(kind, mode, "float32", 80, 44)
    layer.enable_lora(2, b_initializer="glorot_uniform")
    gradient = rabbet.grad(lambda x: (product(x) ** 2).sum())
    check(gradient, rabbet.tensor(normal(1, 3, 80)), 80 * 44, 1e-4)


@pytest.mark.parametrize("policy", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "mode", ["int4", "int4/32", "gptq/4/32", "gptq/2/16", "gptq/8/-1", "awq/4/32"]
)
@pytest.mark.parametrize("columns", [256, 264])  # Whole panels are decoded in one pass.
def test_many_rows_meet_the_very_weights_that_keras_decodes(mode, policy, columns):
    _, product = quantized_layer("dense", mode, policy, 416, columns)
    x = rabbet.tensor(3 * np.eye(416)[None], policy)
    with counting_launches() as launches:
        y = rabbet.jit(product, executor="c")(x)
    assert "contract_codes" in launches
    np.testing.assert_array_equal(y, product(x))
