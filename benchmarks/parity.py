"""Compare the first five training losses of each benchmark model across backends.

    python parity.py [--peers jax,torch] [--only mlp,lstm] [--keep FOLDER]

Every backend starts from the same weights, with dropout off. A distance is the largest relative
difference in a loss.
"""

import itertools

import numpy as np
from children import in_child
from distances import judge, start_from

STEPS = 5


def workload_names():
    import workloads

    return list(workloads.WORKLOADS)


def observe(name, start):
    import workloads

    workloads.rng = np.random.default_rng(0)  # The same data, whichever others have run.
    model, batches = workloads.WORKLOADS[name]()
    start_from(start, model)
    steps = itertools.islice(itertools.cycle(batches), STEPS)
    return {"losses": np.array([model.train_on_batch(*b, return_dict=True)["loss"] for b in steps])}


def relative_gap(losses, exact):
    return np.max(abs(losses - exact) / abs(exact))


if __name__ == "__main__":
    judge(__file__, __doc__, in_child(workload_names), relative_gap)
