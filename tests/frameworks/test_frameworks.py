"""Rabbet beside TensorFlow and torch. Keras imports whatever is installed, so `make test` runs
these in an environment of their own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from helpers import WITHOUT_FRAMEWORKS, assert_close, normal, run_python

X, Y = normal(23, 3), np.arange(23) % 2


def trained(*data, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    history = model.fit(*data, epochs=2, shuffle=False, verbose=0, **options).history
    logs = model.evaluate(*data, verbose=0, **options)
    return history, logs, model.predict(data[0], verbose=0, **options), model.get_weights()


def test_tf_data_trains_as_arrays_do():
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5).prefetch(2)
    assert_close(trained(dataset), trained(X, Y, batch_size=5), 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_trains_as_arrays_do(workers):
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    loader = torch.utils.data.DataLoader(dataset, batch_size=5, num_workers=workers)
    assert_close(trained(loader), trained(X, Y, batch_size=5), 0)


def test_their_tensors_are_taken_as_arrays():
    for convert in (tf.constant, torch.from_numpy):
        assert_close(keras.ops.exp(convert(X)), np.exp(X))
        assert_close(trained(convert(X), convert(Y))[-1], trained(X, Y)[-1], 0)


@pytest.mark.parametrize("relu", [tf.nn.relu, lambda x: np.maximum(np.asarray(x), 0)])
def test_a_layer_may_return_their_tensors(relu):
    class Foreign(keras.layers.Layer):
        def call(self, x):
            return relu(x)

    model = keras.Sequential([keras.Input((3,)), Foreign()])
    assert model.output_shape == (None, 3)
    assert_close(model(X), np.maximum(X, 0))


def test_text_layers_work_in_a_tf_data_pipeline():
    texts = ["fine film", "dull film"] * 4
    to_ids = keras.layers.TextVectorization(output_sequence_length=3)
    to_ids.adapt(texts)
    dataset = tf.data.Dataset.from_tensor_slices((texts, Y[:8])).batch(4)
    expected = trained(np.asarray(to_ids(texts)), Y[:8], batch_size=4)
    assert_close(trained(dataset.map(lambda x, y: (to_ids(x), y))), expected, 0)


@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_a_model_saved_there_trains_on_here_without_it(backend, tmp_path):
    np.savez(tmp_path / "data.npz", X, Y)
    start = "import keras, numpy as np; x, y = np.load('data.npz').values()\n"
    finish = "model.train_on_batch(x, y); np.savez(keras.backend.backend(), *model.get_weights())"
    there = (
        "stack = [keras.layers.Dense(4), keras.layers.RMSNormalization(), keras.layers.Dense(1)]\n"
        "model = keras.Sequential(stack); model.compile(keras.optimizers.AdamW(0.1), 'mse')\n"
        "model.fit(x, y, epochs=3); model.save('model.keras')\n"
    )
    run_python(start + there + finish, tmp_path, KERAS_BACKEND=backend)
    here = "model = keras.saving.load_model('model.keras')\n"
    run_python(WITHOUT_FRAMEWORKS + start + here + finish, tmp_path)
    found, expected = (dict(np.load(tmp_path / f"{name}.npz")) for name in ("rabbet", backend))
    assert_close(found, expected, 1e-4)


def test_training_imports_neither(tmp_path):
    script = """
        import sys
        import keras, keras_rabbet, numpy as np

        class Head(keras.layers.Layer):
            def call(self, x):
                return x[:, -1]

        stack = [keras.layers.Lambda(lambda x: x[:, :3]), keras.layers.Dense(2)]
        model = keras.Sequential([keras.Input((None, 2)), *stack, Head()])
        model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
        x, y = np.ones((4, 5, 2)), np.ones((4, 2))
        model.fit(x, y, validation_split=0.5)
        model.compile("adam", "mse")
        model.fit(x, y), model.evaluate(x, y), model.predict(x), keras_rabbet.check(model, x, y)
        assert not {"tensorflow", "torch"} & set(sys.modules)
    """
    run_python(script, tmp_path, RABBET_EXECUTOR="numpy")
