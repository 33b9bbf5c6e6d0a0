"""Models saved here load on JAX and train alike, and come back."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_models
from helpers import assert_close

pytestmark = pytest.mark.xdist_group("jax")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, build in keras_models.MODELS.items():
        keras.utils.set_random_seed(0)
        model, x, y = build()
        model.train_on_batch(x, y)  # So that the optimizer has state to save.
        model.save(folder / f"{name}.keras")
        np.savez(folder / f"{name}.npz", x, y)
    command = [sys.executable, keras_models.__file__, folder]
    on_jax = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}  # On a GPU it would round to TF32.
    on_jax["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling is most of its time.
    subprocess.run(command, env={**os.environ, **on_jax}, check=True)
    return folder


@pytest.mark.parametrize("name", keras_models.MODELS)
def test_a_saved_model_predicts_and_trains_as_on_jax(folder, name, executor):
    x, y = np.load(folder / f"{name}.npz").values()
    *expected, later_predictions = np.load(folder / f"{name}.seen.npz").values()
    predictions, logs, change = keras_models.observe(
        keras.saving.load_model(folder / f"{name}.keras"), x, y
    )
    assert_close([predictions, logs], expected[:2])
    assert_close(change, expected[2], 1e-3)

    from_jax = keras.saving.load_model(folder / f"{name}.back.keras")
    assert_close(from_jax.predict_on_batch(x), later_predictions)
    assert int(from_jax.optimizer.iterations) == 2
