"""Time models that are exported as C, beside Rabbet itself, on one core.

    python c_file.py [--only served.scorer,workloads.lstm] [--batches] [--exports FOLDER]

Each is built with `cc -O2 -march=native`, and must match `predict_on_batch` to 1e-4 of the largest
output. It takes one sample or, with `--batches`, the benchmark's batch. `rabbet` is Rabbet's time /
the file's time, so above 1 the file is ahead. With `--exports`, the models of served.py also meet
the three runtimes of serving.py, which says what that needs.
"""

import argparse
import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

os.environ.update(KERAS_BACKEND="rabbet", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")

import keras
import numpy as np
import other_workloads
import served
import workloads
from children import gap
from timing import timed

TOLERANCE = 1e-4
MODELS = {
    f"{module.__name__}.{name}": build
    for module, builds in (
        (workloads, workloads.WORKLOADS),
        (other_workloads, other_workloads.WORKLOADS),
        (served, served.MODELS),
    )
    for name, build in builds.items()
}


def model_and_input(name, whole_batch):
    keras.utils.set_random_seed(0)
    served.rng, workloads.rng = np.random.default_rng(0), np.random.default_rng(0)
    model, data, *batch = MODELS[name]()
    x = data if batch else data[0][0]
    norms = [n for n in model._flatten_layers() if isinstance(n, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0  # With its initial statistics, a deep model ignores its input.
    if norms:
        model(np.concatenate([x[:1], np.flip(x[:1], 1), np.flip(x[:1], 2), -x[:1]]), training=True)
    if batch and whole_batch:
        return model, np.concatenate([np.roll(x, i, 1) for i in range(*batch)])
    return model, x if whole_batch else x[:1]


def build(model, x, library):
    """Returns the file's megabytes, and the seconds that it took to compile."""
    source = library.parent / "model.c"
    model.export(source, format="c", input_signature=[x], verbose=False)
    flags = "-O2", "-march=native", "-fPIC", "-shared"
    command = [*shlex.split(os.environ.get("CC", "cc")), *flags, source, "-lm", "-o", library]
    before, size = os.times(), source.stat().st_size
    subprocess.run(command, check=True)
    source.unlink()
    return size / 1e6, sum(os.times()[2:4]) - sum(before[2:4])


def in_c(library, x, like):
    loaded, y = ctypes.CDLL(str(library)), np.empty_like(like)
    loaded.model_workspace_bytes.restype = ctypes.c_size_t
    arrays = x, y, np.empty(loaded.model_workspace_bytes(), "uint8")
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]
    return lambda: loaded.model_run(*pointers) or y


def compare(name, args, folder):
    model, x = model_and_input(name, args.batches)
    rivals, (module, own_name) = {}, name.split(".")
    if args.exports and module == "served":
        import serving

        _, sample, batch = MODELS[name]()
        model = serving.exported(model, sample, batch, stem := str(args.exports / own_name))
        rivals = {
            r: job for r, job in serving.runners(model, x, stem).items() if r in serving.RUNTIMES
        }
    library, report = folder / f"{name}-{len(x)}.so", f"{name:31}"
    if not library.exists():
        report += "  {:.0f} MB compiled in {:.0f} s".format(*build(model, x, library))
    expected = model.predict_on_batch(x)
    jobs = {"c": in_c(library, x, expected), "rabbet": lambda: model.predict_on_batch(x), **rivals}
    if not (apart := gap(jobs["c"](), expected)) < TOLERANCE:
        raise SystemExit(f"{name} is {apart:.1e} away from predict")
    report += f"  gap {apart:.1e}"
    if not args.build_only:
        times = dict(zip(jobs, 1e3 * timed(*jobs.values(), rounds=7, budget=0.1)))
        report += f"  {(own := times.pop('c')):8.4f} ms"
        report += "".join(f"  {rival} {ms / own:.2f}" for rival, ms in times.items())
    print(report, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", help="model names, comma-separated")
    parser.add_argument("--batches", action="store_true")
    parser.add_argument("--exports", type=Path)
    parser.add_argument("--libraries", type=Path, help="a folder that keeps them for later runs")
    parser.add_argument("--build-only", action="store_true")
    args = parser.parse_args()
    os.environ.update(RABBET_NUM_THREADS="1", RABBET_LOOPS="compiled")
    if not args.build_only:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only.split(",") if args.only else MODELS:
            compare(name, args, args.libraries or Path(folder))


if __name__ == "__main__":
    main()
