"""Export MiniLM to ONNX in float32, int8 and int4, and run each in ONNX Runtime.

    python exported_quantized.py

    file_mb   the size of the file
    run_mb    the peak memory of a process that loads it and runs one sample, on Linux
    one_ms    one sample of 128 tokens
    batch_ms  a batch of 16
    gap       the largest difference from `predict`, as a share of the largest output
    nudged    the same for `predict` itself, once its first norm's scale is one float higher
    rounding  the same between `predict` and the float32 model

int8 rounds each layer's input, so a change in a last bit can move a code by a whole step. No
runtime with its own order of sums can then be expected nearer to `predict` than "nudged".
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from children import gap, in_child
from timing import timed

MODES = (None, "int8", "int4")
IDS = np.random.default_rng(0).integers(0, 30_522, (16, 128), "int32")


def export(folder):
    """What `predict` gives in each mode, before and after the nudge."""
    import keras
    from served import minilm

    results = {}
    for mode in MODES:
        keras.utils.set_random_seed(0)
        model, *_ = minilm()
        if mode:
            model.quantize(mode, verbose=False)
        model.export(Path(folder, f"{mode}.onnx"), format="onnx", verbose=False)
        expected = model.predict_on_batch(IDS)
        scale = model.layers[2].gamma
        scale.assign(np.nextafter(scale.numpy(), np.float32(2)))
        results[mode] = expected, model.predict_on_batch(IDS)
    return results


def runner(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def peak_megabytes(path):
    runner(path)(IDS[:1])
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def milliseconds(runs, x):
    return 1e3 * timed(*(lambda run=run: run(x) for run in runs))


def main():
    columns = ("file_mb", "run_mb", "one_ms", "batch_ms", "gap", "nudged", "rounding")
    with tempfile.TemporaryDirectory() as folder:
        predicted = in_child(export, folder)
        paths = [Path(folder, f"{mode}.onnx") for mode in MODES]
        runs = list(map(runner, paths))
        times = zip(milliseconds(runs, IDS[:1]), milliseconds(runs, IDS))
        print(f"{'':8}" + "".join(f"{column:>10}" for column in columns))
        for mode, path, run, own in zip(MODES, paths, runs, times):
            expected, nudged = predicted[mode]
            costs = path.stat().st_size / 1e6, in_child(peak_megabytes, path), *own
            gaps = (gap(y, expected) for y in (run(IDS), nudged, predicted[None][0]))
            cells = [*(f"{n:10.1f}" for n in costs), *(f"{n:10.1e}" for n in gaps)]
            print(f"{mode or 'float32':8}" + "".join(cells))


if __name__ == "__main__":
    main()
