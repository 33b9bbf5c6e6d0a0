"""Many lookups or slices of one tensor make one gradient of its size, also in loops."""

import numpy as np
import pytest

import rabbet
from helpers import assert_close, exact, normal, weighted_sum
from rabbet.core.primitive import Movement, Primitive
from rabbet.transforms.accumulation import traced_rows
from rabbet.transforms.remat import remat

SHAPE = 40, 50, 2


def in_a_list(read, x, turns):
    return rabbet.stack([read(x, rabbet.tensor(i)) for i in range(turns)])


def with_integers(read, x, turns):
    return rabbet.stack([read(x, i) for i in range(turns)])


def in_a_scan(read, x, turns):
    return rabbet.scan(lambda c, i: (c, read(x, i)), (), rabbet.arange(turns))[1]


def in_a_carry(read, x, turns):
    return rabbet.scan(lambda x, i: (x, read(x, i)), x, rabbet.arange(turns))[1]


def in_nested_scans(read, x, turns):
    def row(c, positions):
        return rabbet.scan(lambda c, i: (c, read(x, i)), c, positions)

    return rabbet.scan(row, (), rabbet.arange(turns).reshape(-1, 2))[1]


def in_branches(read, x, turns):
    def choose(x, i):
        return rabbet.cond(i % 3 == 0, lambda: read(x, i), lambda: 2 * read(x, i // 2))

    return in_a_scan(choose, x, turns)


def recomputed(read, x, turns):
    return in_a_scan(remat(read), x, turns)


def in_an_open_loop(read, x, turns, bound=None):
    def turn(carry):
        return carry[0] + 1, carry[1] / 2 + read(x, carry[0])

    start = 0, read(x, 0)
    return rabbet.while_loop(lambda c: c[0] < turns, turn, start, maximum_iterations=bound)[1]


def in_a_bounded_loop(read, x, turns):
    return in_an_open_loop(read, x, turns, bound=30)


READS = {
    "rows": lambda x, i: x[i % 7],
    "columns": lambda x, i: x[:, i],
    "cells": lambda x, i: x[i, 2 * i],
    "twice": lambda x, i: x[i] - x[i + 1] * 3,
}
SLICES = {
    "tiles": lambda x, i: x[i : i + 3, 2 * i : 2 * i + 2],
    "backwards": lambda x, i: x[3:9, i + 4 : i : -2, 1],
    "same": lambda x, i: x[2, 3:],
    "cast": lambda x, i: x.astype("float32").reshape(-1)[5 * i : 5 * i + 9].astype(x.dtype),
}
LOOPS = in_a_scan, in_a_carry, in_nested_scans, in_branches, recomputed
LOOPS += in_an_open_loop, in_a_bounded_loop
CASES = [
    *((name, with_integers) for name in READS | SLICES),
    *((name, in_a_list) for name in READS),
    *((name, loop) for name in ("cells", "twice") for loop in LOOPS),
    ("columns", in_a_scan),
]
each_case = pytest.mark.parametrize(("name", "loop"), CASES)


def total(name, loop, turns):
    return weighted_sum(lambda x: rabbet.sin(loop((READS | SLICES)[name], x, turns)))


def check_slope(function, executor):
    x, direction = (normal(*SHAPE, seed=seed, dtype="float64") for seed in (0, 1))
    above, below = (float(function(exact(x + step * direction))) for step in (1e-3, -1e-3))
    for run in (rabbet.grad(function), rabbet.jit(rabbet.grad(function), executor=executor)):
        assert_close(np.sum(run(exact(x)).array * direction), (above - below) / 2e-3, 1e-3)


@each_case
def test_the_gradient_is_the_slope(name, loop):
    check_slope(total(name, loop, 12), "numpy")


@pytest.mark.parametrize("loop", [in_a_list, in_branches, in_an_open_loop])
def test_second_derivatives(loop):
    check_slope(weighted_sum(rabbet.grad(total("twice", loop, 12))), "numpy")


@pytest.mark.parametrize("loop", [with_integers, in_a_scan, in_an_open_loop])
def test_more_rows_than_the_table_has(loop, executor):
    def read(x, i):
        return x[rabbet.arange(30) * i % 40] * x[0]

    check_slope(weighted_sum(lambda x: loop(read, x, 8)), executor)


@each_case
def test_work_on_the_whole_tensor_does_not_grow_with_the_reads(name, loop, monkeypatch):
    """An open loop scatters into its total on each turn, which a device does in place."""
    evaluate, passes = Primitive.evaluate, []

    def counting(primitive, inputs, params, specs):
        is_whole = any(np.prod(spec.shape) == np.prod(SHAPE) for spec in specs)
        is_free = primitive.name in ("identity", "cast") or isinstance(primitive, Movement)
        is_in_place = primitive.name == "scatter" and loop is in_an_open_loop
        passes[-1] += is_whole and not is_free and not is_in_place
        return evaluate(primitive, inputs, params, specs)

    monkeypatch.setattr(Primitive, "evaluate", counting)
    for turns in (10, 18):
        passes.append(0)
        gradient = rabbet.grad(total(name, loop, turns))
        rabbet.jit(gradient, executor="numpy")(normal(*SHAPE))
        if loop not in (recomputed, in_a_carry):
            gradient(normal(*SHAPE))
    assert passes[1] <= passes[0]


def test_the_rows_of_a_gradient_are_read_off_its_trace():
    found = []

    def function(x, ids):
        def looked_up(x):
            return x[ids].sum() + in_a_scan(READS["rows"], x, 4).sum()

        for loss in (looked_up, lambda x: looked_up(x) + (x * x).sum()):
            found.append(traced_rows(rabbet.grad(loss)(x)))

    rabbet.jit(function).graph(normal(*SHAPE), np.arange(3))
    sparse, dense = found
    assert sum(rows.positions.size for rows in sparse) == 3 + 4 and dense is None


def test_loops_over_one_table_make_one_gradient_of_its_size():
    def loss(x):
        return sum(in_a_scan(READS["rows"], x, n).sum() for n in (3, 4, 5))

    nodes = rabbet.jit(rabbet.grad(loss)).graph(normal(*SHAPE)).nodes
    whole = [node.primitive.name for node in nodes if node.outputs[0].shape == SHAPE]
    assert whole == ["broadcast_to", "scatter"]
