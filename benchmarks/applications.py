"""Compare some of `keras.applications` across backends: logits, and one step of SGD.

    python applications.py [--peers jax,torch] [--only ResNet50] [--keep FOLDER]

Every backend starts from the same weights, with dropout off and batch-norm statistics set from a
batch. A distance is the largest difference, as a share of the largest value.
"""

import numpy as np
from children import gap
from distances import judge, start_from

NAMES = "ResNet50 EfficientNetB0 ConvNeXtTiny DenseNet121 Xception MobileNetV3Small"
SHAPE, CLASSES = (8, 96, 96, 3), 10


def observe(name, start):
    import keras

    options = {"weights": None, "classes": CLASSES, "classifier_activation": None}
    model = getattr(keras.applications, name)(input_shape=SHAPE[1:], **options)
    rng = np.random.default_rng(0)
    # Coarse blocks, so that images differ at the scales that deep layers see.
    blocks = rng.uniform(0, 200, (2, SHAPE[0], 6, 6, 3)).repeat(16, 2).repeat(16, 3)
    first, second = (blocks + rng.uniform(0, 55, blocks.shape)).astype("float32")
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0

    def set_statistics():
        model.compile(keras.optimizers.SGD(0.0), "mse")
        model.train_on_batch(first, np.zeros((len(first), CLASSES)))

    def flat():
        return np.concatenate(
            [keras.ops.convert_to_numpy(w).ravel() for w in model.trainable_weights]
        )

    start_from(start, model, set_statistics)
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    logits, before = model.predict_on_batch(second), flat()
    model.train_on_batch(second, np.arange(len(second)) % CLASSES)
    return {"logits": logits, "step": flat() - before}


if __name__ == "__main__":
    judge(__file__, __doc__, NAMES.split(), gap)
