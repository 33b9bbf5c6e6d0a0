from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from helpers import normal


class Row(NamedTuple):
    """`call(op, *inputs)` gives what `oracle(*inputs)` does. Float inputs get a gradient check."""

    call: Callable
    oracle: Callable
    inputs: tuple
    is_traceable: bool = True
    # Rounding to a narrower type, or stopping gradients, is not what finite differences see.
    has_gradient: bool = True


def direct(oracle, *inputs, **options):
    """The op on `inputs` and `options`, against an oracle of the inputs alone."""
    return Row(lambda op, *xs: op(*xs, **options), oracle, inputs)


def twin(reference, call, *inputs, **flags):
    """The op and a reference that is called in the same way."""
    return Row(call, lambda *xs: call(reference, *xs), inputs, **flags)


def wide(*shape, seed=0):
    """float64 values that float32 holds exactly."""
    return normal(*shape, seed=seed).astype("float64")


A, B, LINE, CUBE = wide(3, 4), wide(3, 4, seed=1), wide(4), wide(2, 3, 4)
POSITIVE, UNIT = np.abs(A) + 0.25, np.round(np.tanh(A) * 58) / 64
INTS = np.array([[12, -18, 0, 7], [8, 27, 5, 0]], "int32")
IMAGES, SQUARES = wide(2, 5, 4, 3), wide(2, 4, 4)
