"""Judges each backend by its distance from a run in float64, which torch makes.

Rabbet may be twice as far from it as the furthest other backend. A fixed bound would not do, since
the distance that float32 itself causes differs a millionfold between models.
"""

import argparse
import contextlib
import importlib
import tempfile
from pathlib import Path

import numpy as np
from children import in_child

EXACT, ALLOWANCE = "float64", 2


def start_from(path, model, prepare=lambda: None):
    """Turns dropout off, and sets the weights that the first backend had after `prepare`."""
    import keras

    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    if path.exists():
        model.set_weights(list(np.load(path).values()))
    else:
        prepare()
        np.savez(path, *model.get_weights())


def _refusing_to_round():
    """In here, torch raises if it turns a float64 into a narrower float."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    def float_sizes(nest):
        tensors = (x for x in tree_leaves(nest) if isinstance(x, torch.Tensor))
        return {x.element_size() for x in tensors if x.is_floating_point() and x.numel()}

    class Guard(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if 8 in float_sizes(args) and float_sizes(result) - {8}:
                raise TypeError(f"{op} rounded a float64.")
            return result

    return Guard()


def _observe_each(script, folder, names, label):
    import keras

    if label == EXACT:
        keras.config.set_x64_mode("explicit_x64")
        keras.config.set_floatx("float64")
    for name in names:
        keras.utils.set_random_seed(0)
        with _refusing_to_round() if label == EXACT else contextlib.nullcontext():
            seen = importlib.import_module(script).observe(name, folder / f"{name}-start.npz")
        if label == EXACT and any(value.dtype != EXACT for value in seen.values()):
            raise TypeError(f"{name} did not run in float64.")
        np.savez(folder / f"{name}-{label}.npz", **seen)


def _report(folder, names, backends, distance):
    """Prints the table, and returns the rows where Rabbet is too far."""
    print(f"{'':26}" + "".join(f"{label:>12}" for label in (*backends, "ratio")))
    too_far = []
    for name in names:
        for figure, exact in np.load(folder / f"{name}-{EXACT}.npz").items():
            found = [distance(np.load(folder / f"{name}-{b}.npz")[figure], exact) for b in backends]
            ratio, row = found[0] / np.max(found[1:]), f"{name} {figure}"
            print(f"{row:26}" + "".join(f"{value:12.1e}" for value in found) + f"{ratio:12.2f}")
            if not ratio <= ALLOWANCE:
                too_far.append(row)
    return too_far


def judge(script, description, names, distance):
    """The command line of a script whose `observe(name, start)` returns a dict of arrays."""
    parser = argparse.ArgumentParser(
        description=f"{description}\n{__doc__}",
        epilog="JAX_PYTHON, RABBET_PYTHON and so on name another interpreter for that backend.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--peers", default="jax,torch,tensorflow", help="the first sets the start")
    parser.add_argument("--only", default=",".join(names), help="names, comma-separated")
    parser.add_argument("--keep", type=Path, help="a folder of results: only Rabbet's are redone")
    args = parser.parse_args()

    peers, names = args.peers.split(","), args.only.split(",")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for label in (*peers, EXACT, "rabbet"):
            kept = [
                n for n in names if label != "rabbet" and (folder / f"{n}-{label}.npz").exists()
            ]
            if missing := [name for name in names if name not in kept]:
                backend = "torch" if label == EXACT else label
                in_child(_observe_each, Path(script).stem, folder, missing, label, backend=backend)
        too_far = _report(folder, names, ["rabbet", *peers], distance)
    if too_far:
        raise SystemExit(f"Too far from float64: {', '.join(too_far)}")
