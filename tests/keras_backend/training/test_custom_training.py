"""The GAN, the hand-written loop and Grad-CAM of docs/training.md."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import rabbet
from helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("error")


def documented(pattern):
    page = (Path(__file__).parents[3] / "docs/training.md").read_text("utf-8")
    names = {"keras": keras, "layers": layers, "ops": ops, "rabbet": rabbet}
    exec(re.search(pattern, page, re.S)[0], names)
    return names


def documented_gan():
    return documented(r"class GAN.*?return logs")["GAN"]()


def test_grad_cam_reaches_a_layer_inside_a_nested_residual_block():
    grad_cam = documented(r"from unittest.*?ops.relu.*?\n")["grad_cam"]
    x, conv, head = keras.Input((4, 4, 3)), layers.Conv2D(3, 1), layers.Dense(5)
    stack = [keras.Model(x, x + conv(x)), layers.GlobalAveragePooling2D(), head]
    images, model = normal(2, 4, 4, 3), keras.Sequential([keras.Input((4, 4, 3)), *stack])
    maps = images @ conv.kernel.numpy()[0, 0]
    expected = np.maximum(maps @ head.kernel.numpy()[:, 1] / 16, 0)
    assert_close(grad_cam(model, conv, images, 1), expected)
    assert "call" not in vars(conv)


def test_the_gan_is_compiled_and_matches_its_eager_run():
    def trained(run_eagerly):
        keras.utils.set_random_seed(0)
        gan, calls = documented_gan(), []
        draw, start = gan.draw, gan.get_weights()
        gan.draw = lambda count: calls.append(count) or draw(count)
        gan.compile(run_eagerly=run_eagerly)
        logs = gan.fit(normal(80, 2) + 1, batch_size=16, shuffle=False, verbose=0).history
        return [a - b for a, b in zip(gan.get_weights(), start)], logs, calls

    (changes, logs, calls), (expected, eager_logs, eager_calls) = trained(False), trained(True)
    assert len(calls) < len(eager_calls) == 10
    assert all(abs(change).max() > 1e-3 for change in changes)
    assert_close((changes, logs), (expected, eager_logs), 1e-4)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("wrap", [rabbet.jit, lambda function: function])
def test_value_and_grad_follows_keras_variables_through_a_model(policy, wrap):
    x, dense = normal(6, 3), layers.Dense(2, dtype=policy)
    dense.build(x.shape)
    step = wrap(lambda x: rabbet.value_and_grad(lambda _: dense(x).sum())(dense.weights))
    kernel_gradient = np.repeat(x.sum(0)[:, None], 2, 1)
    expected = (x @ dense.kernel.numpy()).sum(), [kernel_gradient, np.full(2, 6.0)]
    assert_close(step(x), expected, 1e-5 if policy == "float32" else 5e-3, any_dtype=True)
