"""Compare some of `keras.applications` with Keras on JAX: logits, and one step of SGD.

    python applications.py [--backends rabbet,torch] [--only ResNet50]

Every backend starts from JAX's weights, with dropout off and batch-norm statistics set from a
batch. A figure is the largest difference from JAX as a share of JAX's largest value. The bound is
1e-3, or torch's figure. The last column compares the step with Rabbet's in float64 instead.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from children import gap, in_child

NAMES = "ResNet50,EfficientNetB0,ConvNeXtTiny,DenseNet121,Xception,MobileNetV3Small"
SHAPE, CLASSES, TOLERANCE = (8, 96, 96, 3), 10, 1e-3


def observe(folder, name, label):
    import keras

    if label == "float64":
        keras.config.set_x64_mode("explicit_x64")
        keras.config.set_floatx("float64")
    keras.utils.set_random_seed(0)
    options = {"weights": None, "classes": CLASSES, "classifier_activation": None}
    model = getattr(keras.applications, name)(input_shape=SHAPE[1:], **options)
    rng = np.random.default_rng(0)
    # Coarse blocks, so that images differ at the scales that deep layers see.
    blocks = rng.uniform(0, 200, (2, SHAPE[0], 6, 6, 3)).repeat(16, 2).repeat(16, 3)
    first, second = (blocks + rng.uniform(0, 55, blocks.shape)).astype("float32")
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    if (start := folder / f"{name}.npz").exists():
        model.set_weights(list(np.load(start).values()))
    else:
        model.compile(keras.optimizers.SGD(0.0), "mse")
        model.train_on_batch(first, np.zeros((len(first), CLASSES)))
        np.savez(start, *model.get_weights())

    def flat():
        return np.concatenate(
            [keras.ops.convert_to_numpy(w).ravel() for w in model.trainable_weights]
        )

    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    logits, before = model.predict_on_batch(second), flat()
    model.train_on_batch(second, np.arange(len(second)) % CLASSES)
    return logits, flat() - before


def observed_on(label, folder, name):
    return in_child(observe, Path(folder), name, label, backend=label.replace("float64", "rabbet"))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="JAX_PYTHON, RABBET_PYTHON and so on name another interpreter for that backend.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--backends", default="rabbet,torch")
    parser.add_argument("--only", default=NAMES, help="model names, comma-separated")
    args = parser.parse_args()

    print(f"{'model':18}{'backend':12}{'logits':>10}{'step':>10}{'float64':>10}")
    apart = []
    for name in args.only.split(","):
        with tempfile.TemporaryDirectory() as folder:
            labels = ["jax", *args.backends.split(",")]
            seen = {label: observed_on(label, folder, name) for label in (*labels, "float64")}
        gaps = {label: np.array(list(map(gap, seen[label], seen["jax"]))) for label in labels}
        for label, own in gaps.items():
            figures = (*own, gap(seen[label][1], seen["float64"][1]))
            print(f"{name:18}{label:12}", *(f"{figure:9.1e}" for figure in figures), flush=True)
        if not np.all(gaps.get("rabbet", 0) <= np.maximum(gaps.get("torch", 0), TOLERANCE)):
            apart.append(name)
    if apart:
        raise SystemExit(f"Too far from JAX: {', '.join(apart)}")


if __name__ == "__main__":
    main()
