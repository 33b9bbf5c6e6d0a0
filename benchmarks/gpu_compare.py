#!/usr/bin/env python3
"""Time the models of gpu_workloads.py on Rabbet, JAX and torch, on one GPU.

Each pair of a model and a backend gets a process of its own, and runs `fit` and `predict` with
default settings. Compiling takes most of the time, so `--jobs` processes do that at once. They are
then timed one at a time, while the others wait. Columns:

    fit_ms      one training step, median over the later epochs
    predict_ms  one `predict` batch, median over the later passes

The last rows are best peer / rabbet: above 1, rabbet is ahead.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import HERE, child, load, seconds

COLUMNS = ("fit_ms", "predict_ms")
READY = "ready to be timed"
TF32 = {
    "on": {"RABBET_TF32": "1", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"},
    "off": {
        "RABBET_TF32": "0",
        "NVIDIA_TF32_OVERRIDE": "0",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    },
}


def median_ms(job):
    """Of five runs, or as many as start within two seconds."""
    times = []
    while len(times) < 5 and sum(times) < 2:
        times.append(seconds(job))
    return 1e3 * statistics.median(times)


def measure(workloads, name):
    import keras
    import numpy as np

    keras.utils.set_random_seed(0)
    model, batches = load(workloads)[name]()
    steps, size = len(batches), len(batches[0][0])
    x, y = (np.concatenate(part) for part in zip(*batches))
    losses = []

    def epoch():
        losses.extend(model.fit(x, y, batch_size=size, verbose=0).history["loss"])

    def predict():
        model.predict(x, batch_size=size, verbose=0)

    epoch()
    predict()
    print(READY, flush=True)
    sys.stdin.readline()
    row = {"fit_ms": median_ms(epoch) / steps, "predict_ms": median_ms(predict) / steps}
    if not np.isfinite(losses).all():
        raise SystemExit(f"{name} diverged: losses {losses}")
    return row | {"losses": losses}


def start(name, backend, args, errors):
    environment = os.environ | TF32[args.tf32]
    environment |= {
        "KERAS_BACKEND": backend,
        "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1",
        "RABBET_EXECUTOR": "cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    python = os.environ.get(f"{backend.upper()}_PYTHON", sys.executable)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
    command = [python, __file__, "--workloads", args.workloads, "--child", name]
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def time_together(names, backend, args):
    """Yields each name that did not fail, with its row."""
    with tempfile.TemporaryDirectory() as folder:
        children = {}
        for name in names:
            with Path(folder, name).open("w") as errors:
                children[name] = start(name, backend, args, errors)
        for process in children.values():
            next((line for line in process.stdout if line.strip() == READY), None)
        for name, process in children.items():
            output, _ = process.communicate("\n")
            if process.returncode:
                reason = Path(folder, name).read_text().strip().splitlines()[-1:]
                print(f"{name:22}{backend:12} failed: {reason}", flush=True)
            else:
                yield name, json.loads(output.splitlines()[-1])


def show(name, label, row):
    print(f"{name:22}{label:12}" + "".join(f"{row[c]:12.2f}" for c in COLUMNS), flush=True)


def show_ratios(results):
    ratios = []
    for name, rows in results.items():
        peers = [row for backend, row in rows.items() if backend != "rabbet"]
        if peers and "rabbet" in rows:
            ratios.append({c: min(p[c] for p in peers) / rows["rabbet"][c] for c in COLUMNS})
            show(name, "best/rabbet", ratios[-1])
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        if ratios:
            show(label, "best/rabbet", {c: summary(row[c] for row in ratios) for c in COLUMNS})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="JAX_PYTHON, RABBET_PYTHON and so on name another interpreter for that backend.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--backends", default="rabbet,jax,torch")
    parser.add_argument("--workloads", type=Path, default=HERE / "gpu_workloads.py")
    parser.add_argument("--only", help="model names, comma-separated")
    parser.add_argument("--tf32", choices=TF32, default="on", help="for all backends alike")
    parser.add_argument("--jobs", type=int, default=max(os.cpu_count() // 2, 1))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.workloads, args.child)))
        return

    backends = args.backends.split(",")
    names = args.only.split(",") if args.only else child(args.workloads, backends[0], "--list")
    results = {name: {} for name in names}
    print(f"{'model':22}{'backend':12}" + "".join(f"{c:>12}" for c in COLUMNS))
    for backend in backends:
        for first in range(0, len(names), args.jobs):
            for name, row in time_together(names[first : first + args.jobs], backend, args):
                results[name][backend] = row
                show(name, backend, row)
    show_ratios(results)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
