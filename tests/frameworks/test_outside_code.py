"""TensorFlow's ops take Rabbet's tensors by value, so no gradient passes through them."""

import keras
import numpy as np
import pytest
import tensorflow as tf


def squared_error(y, p):
    return tf.reduce_mean(tf.math.squared_difference(y, p), -1)


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
def test_tensorflow_serves_a_metric_and_is_named_in_a_loss():
    x = np.ones((4, 3), "float32")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    model.compile("sgd", "mse", metrics=[squared_error])
    loss, metric = model.train_on_batch(x, x)
    assert metric == pytest.approx(loss)
    model.compile("sgd", squared_error)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"loss 'squared_error'.* no gradient"):
            model.fit(x, x, verbose=0)
