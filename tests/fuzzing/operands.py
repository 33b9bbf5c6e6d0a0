"""Operands that reach a kernel as views, or from work that could be done ahead of a loop."""

import math

import rabbet as rb


def disguised(dice, shape, dtype, most=3):
    """An array of small integers, and a function that makes a tensor of `shape` from it."""
    shape, axis = tuple(shape), dice.randrange(len(shape))
    order = dice.sample(range(len(shape)), len(shape))
    permuted = [shape[order.index(i)] for i in range(len(shape))]
    along = (slice(None),) * axis

    def resized(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    stored, view = dice.pick(
        (shape, lambda x: x),
        (shape, lambda x: x),
        (shape, lambda x: -x),
        (shape, lambda x: rb.flip(x, axis)),
        (permuted, lambda x: rb.transpose(x, order)),
        (shape[::-1], lambda x: x.T),
        (resized(1), lambda x: rb.broadcast_to(x, shape)),
        *[(shape[-1:], lambda x: rb.broadcast_to(x, shape))] * 2,
        (resized(2 * shape[axis]), lambda x: x[*along, ::2]),
        (resized(shape[axis] + 3), lambda x: x[*along, 1:-2]),
        ((math.prod(shape),), lambda x: x.reshape(shape)),
    )
    if dtype == "int32" or dice.chance(0.8):
        return dice.integers(stored, dtype, most), view
    other = "float32" if dtype == "float64" else "float64"
    cast = dice.pick(lambda x: view(x).astype(dtype), lambda x: view(x.astype(dtype)))
    return dice.integers(stored, other, most), cast
