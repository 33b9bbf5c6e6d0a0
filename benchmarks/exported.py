"""Export the benchmark's models and ResNet50 to ONNX, and run them in ONNX Runtime.

    python exported.py

A figure is the largest difference from `predict`, as a share of the largest logit, and must be
under 1e-4. "spread" is how far two samples' logits lie apart, in the same unit.
"""

import tempfile
from pathlib import Path

import keras_rabbet

keras_rabbet.activate()

import keras
import onnx
import onnxruntime
from children import gap
from workloads import WORKLOADS, classifier, floats, ints

TOLERANCE = 1e-4


def resnet50():
    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    return classifier(model, keras.optimizers.SGD(0.0)), [(floats(7, 224, 224, 3), ints(1000, 7))]


def compare(build, path):
    model, batches = build()
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0  # With its initial statistics, a deep model ignores its input.
    model.train_on_batch(*batches[0])
    model.export(path, format="onnx", verbose=False)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    gaps = []
    for x in (batches[0][0][:1], batches[-1][0][:7]):
        expected = model.predict(x, verbose=0)
        gaps.append(gap(session.run(None, {session.get_inputs()[0].name: x})[0], expected))
    return gaps, gap(expected[0], expected[1])


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    print(f"{'':12}{'batch 1':>10}{'batch 7':>10}{'spread':>10}")
    apart = []
    for name, build in {**WORKLOADS, "ResNet50": resnet50}.items():
        with tempfile.TemporaryDirectory() as folder:
            gaps, spread = compare(build, Path(folder, "model.onnx"))
        print(f"{name:12}" + "".join(f"{figure:10.1e}" for figure in (*gaps, spread)), flush=True)
        apart += [] if all(figure < TOLERANCE for figure in gaps) else [name]
    if apart:
        raise SystemExit(f"Too far from predict: {', '.join(apart)}")
