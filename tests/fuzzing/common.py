"""What the kinds of program share: random choices, and comparing results."""

import itertools
import random

import numpy as np
import optree

import eager_paths
import rabbet as rb


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.number, self.rng = seed, np.random.default_rng(seed)

    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def integers(self, shape, dtype="float32", most=3):
        """Small whole numbers, whose sums are exact in any order."""
        return self.rng.integers(-most, most + 1, shape).astype(dtype)

    def ids(self, shape, rows):
        return self.rng.integers(0, rows, shape, "int32")


def tensors(*arrays):
    """In their own dtypes. Left to itself, Rabbet narrows an array of 64 bits."""
    return [rb.tensor(array, array.dtype.name) for array in arrays]


def assert_equal(actual, expected, what, slack=0.0, each=0.0):
    """Two nests. `slack` is a share of an array's largest value, and `each` of each value."""
    pairs = zip(optree.tree_leaves(actual), optree.tree_leaves(expected), strict=True)
    for i, (a, b) in enumerate(pairs):
        a, b, message = np.asarray(a), np.asarray(b), f"{what}, result {i}"
        if a.dtype == b.dtype and np.array_equal(a, b):
            continue
        if slack or each:
            atol = slack * np.abs(b).max(initial=1) if slack else each
            np.testing.assert_allclose(a, b, each, atol, err_msg=message, strict=True)
        else:
            np.testing.assert_array_equal(a, b, message, strict=True)


def assert_each_pair_equal(outcomes, **slack):
    for (first, expected), (second, actual) in itertools.combinations(outcomes.items(), 2):
        assert_equal(actual, expected, f"{second} against {first}", **slack)


def in_each_way(run, program, executor=None):
    """`run(program)` on the reference, op by op on the C kernels, compiled, and with each
    gradient in two programs."""
    with eager_paths.on_kernels():
        eager = optree.tree_map(np.asarray, run(program))
    compiled = run(rb.jit(program, executor=executor))
    with eager_paths.with_taped_gradients(executor):
        taped = run(program)
    return {"reference": run(program), "eager": eager, "compiled": compiled, "taped": taped}


def assert_all_agree(program, arguments, **slack):
    assert_each_pair_equal(in_each_way(lambda form: form(*arguments), program), **slack)


def pulled_back(function, upstream):
    """A function that returns the result, and all arguments' gradients given `upstream(shape)`."""

    def weighted(*args):
        result = function(*args)
        return (result * upstream(result.shape).astype(result.dtype)).sum(), result

    def both(*args):
        gradients, result = rb.grad(weighted, range(len(args)), has_aux=True)(*args)
        return result, gradients

    return both


def signs(dice):
    """A function from a shape to an array of -1, 0 and 1, which is the same each time."""
    seed = dice.getrandbits(32)
    return lambda shape: np.random.default_rng(seed).integers(-1, 2, shape)
