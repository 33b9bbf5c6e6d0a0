"""Compare the first five training losses of each benchmark model with Keras on JAX.

    python parity.py [--backends rabbet,torch] [--only mlp,lstm]

Every backend starts from JAX's weights, with dropout off. A row gives the largest relative
difference from JAX's losses. The bound is 1e-3, or the largest difference between two peers.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

from children import in_child

STEPS, TOLERANCE = 5, 1e-3


def first_losses(folder, names):
    import keras
    import numpy as np
    from workloads import WORKLOADS

    losses = {}
    for name in names or WORKLOADS:
        keras.utils.set_random_seed(0)
        model, batches = WORKLOADS[name]()
        for layer in model._flatten_layers():
            if isinstance(layer, keras.layers.Dropout):
                layer.rate = 0.0
        weights = folder / f"{name}.npz"
        if weights.exists():
            model.set_weights(list(np.load(weights).values()))
        else:
            np.savez(weights, *model.get_weights())
        steps = itertools.islice(itertools.cycle(batches), STEPS)
        losses[name] = [float(model.train_on_batch(*b, return_dict=True)["loss"]) for b in steps]
    return losses


def gap(losses, expected):
    return max(abs(a - b) / abs(b) for a, b in zip(losses, expected, strict=True))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="JAX_PYTHON, RABBET_PYTHON and so on name another interpreter for that backend.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--backends", default="rabbet,torch,tensorflow")
    parser.add_argument("--only", default="", help="workload names, comma-separated")
    args = parser.parse_args()

    backends = args.backends.split(",")
    with tempfile.TemporaryDirectory() as folder:
        expected, *results = [
            in_child(first_losses, Path(folder), args.only and args.only.split(","), backend=name)
            for name in ("jax", *backends)
        ]
    print(f"{'workload':12}" + "".join(f"{label:>12}" for label in (*backends, "bound")))
    apart = []
    for name, losses in expected.items():
        found = {backend: result[name] for backend, result in zip(backends, results)}
        gaps = {backend: gap(own, losses) for backend, own in found.items()}
        peers = [losses, *(own for backend, own in found.items() if backend != "rabbet")]
        bound = max([TOLERANCE, *(gap(b, a) for a, b in itertools.combinations(peers, 2))])
        print(f"{name:12}" + "".join(f"{value:12.1e}" for value in (*gaps.values(), bound)))
        if not gaps.get("rabbet", 0) <= bound:
            apart.append(name)
    if apart:
        raise SystemExit(f"Too far from JAX: {', '.join(apart)}")


if __name__ == "__main__":
    main()
