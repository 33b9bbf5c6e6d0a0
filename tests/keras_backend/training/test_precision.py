"""float64, mixed precision, quantization and LoRA."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import rabbet
from drafts import derived_shapes
from helpers import assert_close, normal
from rabbet.core.context import context

X, Y = normal(8, 16, dtype="float64"), normal(8, 4, dtype="float64")


def linear(optimizer="sgd", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((16,)), layers.Dense(4, use_bias=False, **options)])
    model.compile(optimizer, "mse")
    return model


def slope(kernel):
    return X.T @ (X @ kernel - Y) * 2 / Y.size


@pytest.mark.usefixtures("float64")
def test_a_float64_model_trains_in_float64(executor):
    model = linear(keras.optimizers.SGD(0.1))
    (kernel,) = model.get_weights()
    model.fit(X, Y, epochs=3, verbose=0)
    for _ in range(3):
        kernel = kernel - 0.1 * slope(kernel)
    assert_close([model.get_weights(), model.predict_on_batch(X)], [[kernel], X @ kernel], 1e-13)


@pytest.mark.usefixtures("float64")
def test_a_float64_step_with_second_derivatives_has_no_float32_in_it():
    stack = [
        layers.Conv1D(3, 2),
        layers.LayerNormalization(),
        layers.LSTM(3),
        layers.Dense(1, "gelu"),
    ]
    inner = keras.Sequential([keras.Input((4, 4)), *stack])
    inputs = keras.Input((4, 4))
    curvature = layers.Lambda(ops.grad(ops.grad(inner)), output_shape=(4, 4))
    model = keras.Model(inputs, inner(curvature(inputs)))
    model.compile("adam", "huber")
    batch = ops.convert_to_tensor(X.reshape(8, 4, 4)), ops.convert_to_tensor(Y[:, :1])
    model._symbolic_build(data_batch=batch)
    assert "float32" not in str(rabbet.jit(model.train_step).graph(batch))


@pytest.fixture
def policy(request):
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"], indirect=True)
def test_mixed_precision_follows_float32(policy):
    model = linear(keras.optimizers.SGD(0.1))
    (kernel,) = model.get_weights()
    model.train_on_batch(X, Y)
    assert_close(kernel - model.get_weights()[0], 0.1 * slope(kernel), 2e-2)
    assert model(X).dtype == policy.removeprefix("mixed_")


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"], indirect=True)
def test_mixed_predictions_follow_training_at_any_length(policy, monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "c")
    stack = layers.Conv1D(40, 3, activation="relu"), layers.MaxPooling1D(), layers.Dense(24)
    model = keras.Sequential([keras.Input((None, 16)), *stack])
    model.compile("adam", "mse")
    with derived_shapes() as shapes:
        for length in range(20, 36, 2):
            x = normal(3, length, 16)
            y = model.predict(x, verbose=0)
            with context.using(on_numpy=True):
                assert_close(y, stack[2](stack[1](stack[0](x))), 1e-2)
            model.train_on_batch(x[:, :8], normal(3, 3, 24))
    assert shapes


@pytest.mark.parametrize("policy", ["mixed_float16"], indirect=True)
def test_loss_scaling_skips_a_step_that_overflows(policy):
    model = linear()
    (kernel,) = model.get_weights()
    model.train_on_batch(X, 1e3 * Y)
    np.testing.assert_array_equal(model.get_weights()[0], kernel)
    assert float(model.optimizer.dynamic_scale) == 2**14


def test_clipping_and_an_average_that_overwrites_the_weights():
    options = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}
    model = linear(keras.optimizers.SGD(1.0, global_clipnorm=0.1, **options))
    kernels = model.get_weights()
    for _ in range(2):
        model.train_on_batch(X, Y)
        kernels.append(kernels[-1] - 0.1 * slope(kernels[-1]) / np.linalg.norm(slope(kernels[-1])))
    assert_close(model.get_weights(), [(kernels[1] + kernels[2]) / 2])


@pytest.mark.parametrize(("mode", "tolerance"), [("int8", 0.02), ("int4", 0.15), ("float8", 0.1)])
def test_a_quantized_model_predicts_nearly_alike(mode, tolerance):
    model = linear()
    expected = X @ model.get_weights()[0]
    model.quantize(mode)
    assert_close(model.predict_on_batch(X), expected, tolerance)
    assert_close(model.predict_on_batch(X), model(X))


def test_float8_training_gets_its_scales_as_gradients():
    model = linear()
    model.quantize("float8")
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    assert float(model.layers[0].inputs_amax_history[0]) == pytest.approx(np.abs(X).max())


@pytest.mark.parametrize("mode", [None, "int8"])
def test_lora_trains_only_its_factors(mode):
    model = linear()
    if mode:
        model.quantize(mode)
    dense = model.layers[0]
    dense.enable_lora(2)
    frozen, errors = dense._kernel.numpy(), model.predict_on_batch(X) - Y
    expected = -0.01 * (X @ dense.lora_kernel_a.numpy()).T @ errors * 2 / Y.size
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    assert_close(dense.lora_kernel_b, expected, 1e-4)
    np.testing.assert_array_equal(dense._kernel, frozen)
