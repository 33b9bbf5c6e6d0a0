"""The CPU's kernels for a few rows, on each of Keras's quantized forms, against its eager code."""

import itertools
from unittest import mock

import keras
import numpy as np
import pytest

import rabbet
from fuzzing.harness import counting_launches
from helpers import assert_close, normal
from quantized_layers import MODES, can_be, quantized_layer
from rabbet.compiler import preparation
from rabbet.runtime import devices
from rabbet_kernels.cpu.device import CpuDevice

KERNELS = {"sum_of_narrow_rows", "narrow_dot_products", "sum_of_int8_rows", "int8_dot_products"}
FORMS = [form for form in itertools.product(("dense", "tied", "untied"), MODES) if can_be(*form)]


def on_few_rows(product, *inputs):
    with counting_launches() as launches:
        results = rabbet.jit(lambda: [product(rabbet.tensor(x)) for x in inputs], executor="c")()
    assert KERNELS.intersection(launches) and not any("contract" in name for name in launches)
    return results


@pytest.mark.parametrize(("kind", "mode"), FORMS)
def test_one_row_and_a_few(kind, mode):
    # Both sizes leave part of a vector and of a group over, and the depth is split unevenly.
    _, product = quantized_layer(kind, mode, "float32", 296, 136)
    inputs = normal(1, 1, 296), normal(3, 1, 296)
    assert_close(on_few_rows(product, *inputs), [product(x) for x in inputs], 2e-6)


@pytest.mark.parametrize("policy", ["bfloat16", "float16", "mixed_bfloat16"])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("dense", None), ("dense", "int4/128"), ("tied", "int4/128"), ("dense", "awq/4/32")],
)
def test_each_weight_is_rounded_as_keras_rounds_it(kind, mode, policy, monkeypatch):
    """A row with one number in it gives its product with each weight, and no sum."""
    monkeypatch.setattr(preparation, "MAX_COPIED_BYTES", 0)  # Or float32 is rounded ahead.
    _, product = quantized_layer(kind, mode, policy, 136, 264)
    rows = 3 * np.eye(136, dtype="float32")[[0, 77, 135], None]
    inputs = [x.astype(policy.removeprefix("mixed_")) for x in (rows[:1], rows[1:2], rows)]
    for x, y in zip(inputs, on_few_rows(product, *inputs)):
        np.testing.assert_array_equal(y, product(rabbet.tensor(x)))


@pytest.mark.parametrize(("kind", "mode"), [("dense", "int4/128"), ("tied", "int4/128")])
def test_no_sum_depends_on_the_threads(kind, mode):
    _, product = quantized_layer(kind, mode, "float32", 264, 2200)

    def with_threads(threads):
        device = CpuDevice(target=devices.cpu().target._replace(threads=threads))
        with mock.patch.object(devices, "cpu", lambda: device):
            return on_few_rows(product, normal(1, 1, 264), normal(2, 1, 264))

    for alone, shared in zip(with_threads(1), with_threads(5)):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("kind", ["dense", "tied"])
def test_an_infinite_input_gives_what_keras_gives(kind):
    _, product = quantized_layer(kind, "int4/128", "float32", 136, 72)
    x = normal(1, 1, 136)
    x[0, 0, 131] = np.inf
    np.testing.assert_array_equal(on_few_rows(product, x)[0], product(x))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_largest_sums_of_int8_are_exact(is_transposed):
    a, b = np.full((2, 4500), -128, "int8"), np.full((4500, 40), -128, "int8")
    a[1], b[:, ::2] = 127, 127
    stored = rabbet.tensor(b.T.copy() if is_transposed else b)

    def product(a):
        return a.astype("int32") @ (stored.T if is_transposed else stored).astype("int32")

    np.testing.assert_array_equal(on_few_rows(product, a)[0], a.astype("int32") @ b)


@pytest.mark.parametrize("mode", ["int8", "int4/32"])
def test_lora_trains_as_it_does_eagerly(mode):
    def trained(run_eagerly):
        keras.utils.set_random_seed(0)
        stack = [quantized_layer("dense", mode, "float32", 72, 72)[0] for _ in range(2)]
        for layer in stack:
            layer.enable_lora(2, b_initializer="glorot_uniform")
        model = keras.Sequential([keras.Input((72,)), *stack])
        model.compile("sgd", "mse", run_eagerly=run_eagerly)
        model.fit(normal(4, 72), normal(4, 72, seed=1), batch_size=2, shuffle=False, verbose=0)
        return [weight.numpy() for weight in model.trainable_weights]

    with counting_launches() as launches:
        compiled = trained(run_eagerly=False)
    assert "narrow_dot_products" in launches  # The gradient of the second layer's input.
    assert_close(compiled, trained(run_eagerly=True), 1e-4)


def test_a_group_that_does_not_exist_is_refused():
    layer, product = quantized_layer("dense", "int4/32", "float32", 72, 72)
    layer.g_idx.assign(np.arange(72) // 20)
    with pytest.raises(ValueError, match="index 3 is out of range for size 3"):
        on_few_rows(product, normal(1, 1, 72))
