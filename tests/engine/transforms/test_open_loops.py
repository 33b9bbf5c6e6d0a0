"""Compiled gradients of loops whose number of turns depends on the data."""

import numpy as np
import pytest

import rabbet
from helpers import assert_close, check_gradients, exact, normal
from rabbet.transforms.control import while_gradient


def repeat(turns, function, start, **options):
    def turn(carry):
        return carry[0] + 1, function(*carry)

    return rabbet.while_loop(lambda carry: carry[0] < turns, turn, (0, start), **options)[1]


def swing(start, rate, turns, **options):
    """Each turn's slope depends on its carry, so a wrong checkpoint shows."""
    return repeat(turns, lambda i, x: x + rate * rabbet.sin(x + i), start, **options).sum()


def swing_gradients(x, rate, turns):
    by_start, by_rate = np.ones_like(x), np.zeros_like(x)
    for i in range(turns):
        slope = 1 + rate * np.cos(x + i)
        by_start, by_rate = by_start * slope, by_rate * slope + np.sin(x + i)
        x = x + rate * np.sin(x + i)
    return by_start, by_rate.sum()


@pytest.mark.parametrize("slots", [3, 64])
def test_one_program_reverses_any_number_of_turns(slots, executor, monkeypatch):
    monkeypatch.setattr(while_gradient, "_count_slots", lambda _: slots)
    monkeypatch.setattr(while_gradient, "_MAX_TURNS", 10_000)
    gradient, x = rabbet.jit(rabbet.grad(swing, (0, 1))), normal(3, dtype="float64")
    for turns in (0, 1, 2, 3, 4, 7, 11, *((64, 65, 70, 2200) if executor == "c" else ())):
        found = gradient(exact(x), exact(0.1), np.int32(turns))
        assert_close(found, swing_gradients(x, 0.1, turns), 1e-9)


def test_turns_are_recomputed_only_a_few_times(monkeypatch):
    runs, run = [], rabbet.core.primitive.reference.run

    def counting(name, *args):
        runs.append(name)
        return run(name, *args)

    monkeypatch.setattr(rabbet.core.primitive.reference, "run", counting)
    gradient = rabbet.jit(rabbet.grad(swing), executor="numpy")
    gradient(normal(3), np.float32(0.1), np.int32(200))
    assert 200 < runs.count("sin") <= 4 * 200


@pytest.mark.parametrize("limit", [np.int32(5), np.int32(50), 5, 10**9, 2**62, np.inf])
def test_a_limit_may_be_huge_or_a_tensor(limit):
    def limited(x, limit):
        return swing(x, 0.1, 9, maximum_iterations=limit)

    expected = swing_gradients(normal(3), 0.1, min(limit, 9))[0]
    assert_close(rabbet.jit(rabbet.grad(limited))(normal(3), limit), expected)


def test_nested_open_loops_have_second_derivatives():
    def function(x, w):
        def outer(i, h):
            return repeat(i + 1, lambda _, h: rabbet.tanh(h * w), h) + x

        return repeat(3, outer, x)

    check_gradients(function, [normal(2), normal(2, seed=1)], "numpy")


def test_recomputed_turns_see_the_same_variables_and_assign_none(executor):
    factor = rabbet.Variable(1.0)

    def turn(_, x):
        factor.assign_add(1)
        return x * factor

    gradient = rabbet.jit(rabbet.grad(lambda x, turns: repeat(turns, turn, x)))
    assert float(gradient(np.float32(1), np.int32(4))) == 2 * 3 * 4 * 5
    assert float(factor) == 5


def test_a_buffer_that_a_loop_only_fills_is_not_checkpointed(executor):
    def function(x, turns):
        def turn(i, carry):
            h = rabbet.sin(carry[0])
            return h, rabbet.update(carry[1], [i], h)

        return (repeat(turns, turn, (x, rabbet.zeros((500, 3))))[1] ** 2).sum()

    gradient, arguments = rabbet.grad(function), (normal(3), np.int32(9))
    assert_close(rabbet.jit(gradient)(*arguments), gradient(*map(exact, arguments)))
    nodes = rabbet.jit(gradient).graph(*arguments).nodes
    assert max(np.prod(y.shape) for node in nodes for y in node.outputs) == 500 * 3
