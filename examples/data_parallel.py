"""Trains a convnet on scikit-learn's digits, on as many processes as it is started on.

mpiexec -n 2 python examples/data_parallel.py
"""

import keras_rabbet

keras_rabbet.activate()

import keras
from keras import layers
from sklearn.datasets import load_digits

import rabbet

keras.distribution.initialize()
keras.distribution.set_distribution(keras.distribution.DataParallel())
keras.utils.set_random_seed(0)

digits = load_digits()  # Every rank loads all of it, and trains on its own shard.
images, labels = digits.images[..., None] / 16, digits.target

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(32, 3, use_bias=False),
        layers.BatchNormalization(momentum=0.9, synchronized=True),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(10, "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
batch_size = max(32 // rabbet.distributed.size(), 1)  # For each rank.
model.fit(images[:1500], labels[:1500], batch_size=batch_size, epochs=10, verbose=2)
_, accuracy = model.evaluate(images[1500:], labels[1500:], verbose=0)  # All ranks take part.
if rabbet.distributed.rank() == 0:
    print(f"test accuracy: {accuracy:.4f}")
