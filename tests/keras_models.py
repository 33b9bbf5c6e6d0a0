"""Small models that between them use every kind of layer, loss, metric and optimizer.

Run as a script on another backend, this trains each saved model of a folder one step further.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, losses, metrics, optimizers


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def ints(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape, dtype="int32")


def images():
    inputs = keras.Input((9, 8, 3))
    x = layers.Conv2D(6, 3, padding="same", use_bias=False)(inputs)
    x = layers.ReLU(6)(layers.BatchNormalization()(x))
    x = x + layers.DepthwiseConv2D(3, padding="same", activation="silu")(x)
    x = layers.MaxPooling2D(3, 2, "same")(layers.ZeroPadding2D(((0, 1), (1, 0)))(x))
    x = layers.Conv2DTranspose(4, (3, 2), 2, "same", activation="elu")(x)
    x = layers.GroupNormalization(2)(layers.SeparableConv2D(4, 2, dilation_rate=2)(x))
    x = layers.Flatten()(layers.AveragePooling2D(2, 1, "same")(layers.Conv2D(4, 2, 2, groups=2)(x)))
    model = keras.Model(inputs, layers.Dense(5, "softmax", kernel_regularizer="l2")(x))
    tracked = ["accuracy", metrics.SparseTopKCategoricalAccuracy(2)]
    model.compile(
        optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy", metrics=tracked
    )
    return model, floats(7, 9, 8, 3), ints(5, 7)


def sequences():
    model = keras.Sequential(
        [
            keras.Input((6,), dtype="int32"),
            layers.Embedding(4, 5, mask_zero=True),
            layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
            layers.GRU(4, return_sequences=True, go_backwards=True),
            layers.SimpleRNN(3, return_sequences=True),
            layers.GRU(3, reset_after=False),
            layers.Dense(1, "sigmoid"),
        ]
    )
    tracked = [metrics.AUC(), metrics.Precision(), "accuracy"]
    model.compile(optimizers.SGD(0.5, clipnorm=0.01), "binary_crossentropy", metrics=tracked)
    return model, ints(4, 7, 6), ints(2, 7, 1)


def transformer():
    inputs = keras.Input((5, 6))
    x = layers.LayerNormalization()(layers.Conv1D(6, 2, padding="causal")(inputs))
    x = x + layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    x = x + layers.GroupQueryAttention(3, 4, 2)(x, layers.RMSNormalization()(x))
    model = keras.Model(inputs, layers.TimeDistributed(layers.Dense(4))(layers.Dense(7, "gelu")(x)))
    loss = losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(optimizers.SGD(0.1), loss, metrics=["accuracy"])
    return model, floats(7, 5, 6), np.eye(4, dtype="float32")[ints(4, 7, 5)]


def regression(optimizer, loss):
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(5, "tanh"), layers.Dense(3, "softplus")]
    )
    model.compile(optimizer, loss, metrics=[metrics.RootMeanSquaredError(), metrics.R2Score()])
    return model, floats(7, 4), abs(floats(7, 3))


REGRESSIONS = {
    "adam": "mse",
    "adamw": "mae",
    "rmsprop": "huber",
    "adagrad": "log_cosh",
    "adadelta": "poisson",
    "adamax": "cosine_similarity",
    "nadam": "kl_divergence",
    "lion": "hinge",
    "lamb": "msle",
    "adafactor": "mape",
    "ftrl": "squared_hinge",
}
MODELS = {
    **{build.__name__: build for build in (images, sequences, transformer)},
    **{name: lambda pair=(name, loss): regression(*pair) for name, loss in REGRESSIONS.items()},
}


def observe(model, x, y):
    """Predictions, the logs of one more step, and what that step does to the weights."""
    before, predictions = model.get_weights(), model.predict_on_batch(x)
    logs = np.array(model.train_on_batch(x, y))
    change = np.concatenate([(a - b).ravel() for a, b in zip(model.get_weights(), before)])
    return [predictions, logs, change]


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob("*.keras")):
        model = keras.saving.load_model(path)
        x, y = np.load(path.with_suffix(".npz")).values()
        observed = observe(model, x, y)
        model.save(path.with_suffix(".back.keras"))
        np.savez(path.with_suffix(".seen.npz"), *observed, model.predict_on_batch(x))
