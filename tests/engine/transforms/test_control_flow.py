import numpy as np
import pytest

import rabbet
from helpers import assert_close, check_gradients, normal


def primitives_of(function, *args):
    return [node.primitive.name for node in rabbet.jit(function).graph(*args).nodes]


def test_loops_and_branches_are_single_nodes():
    def function(x):
        x = rabbet.scan(lambda c, _: (c * c, None), x, length=1000)[0]
        x = rabbet.while_loop(lambda c: c < 5, lambda c: c + 1, x)
        return rabbet.cond(x > 0, rabbet.sin, rabbet.cos, x)

    names = primitives_of(function, np.float32(1))
    assert [names.count(name) for name in ("scan", "while_loop", "switch", "sin")] == [1, 1, 1, 0]


def test_switch_clamps_its_index(executor):
    pick = rabbet.jit(lambda i: rabbet.switch(i, [lambda: 10, lambda: 20, lambda: 30]))
    assert [int(pick(np.int32(i))) for i in (-4, 0, 1, 2, 9)] == [10, 10, 20, 30, 30]


def test_the_untaken_branch_does_no_harm(executor):
    def function(x, index):
        return rabbet.cond(index < 3, lambda: rabbet.sqrt(-x[index]) + x[[5]][0], lambda: x.sum())

    gradient = rabbet.jit(rabbet.grad(function))
    assert_close(gradient(np.ones(3), np.int32(7)), np.ones(3))
    with pytest.raises(rabbet.BoundsError, match="index 5"):
        gradient(np.ones(3), np.int32(0))


def test_variables_are_assigned_in_nested_branches_and_loops(executor):
    evens, total, step = rabbet.Variable(0), rabbet.Variable(0.0), rabbet.Variable(10.0)

    def turn(_, x):
        rabbet.cond(x % 2 == 0, lambda: evens.assign_add(1), lambda: total.assign_add(x * step))
        return (), total + 0

    sums = rabbet.jit(lambda xs: rabbet.scan(turn, (), xs)[1])(np.arange(5.0))
    assert (int(evens), float(total), sums.tolist()) == (3, 40, [0, 10, 10, 40, 40])


def test_carries_may_swap_and_be_outputs(executor):
    def turn(carry, x):
        a, b = carry
        return (b, a + x), (a, b, x)

    xs = normal(5, 3)
    a, b, firsts, seconds = np.zeros(3), np.ones(3), [], []
    for x in xs[::-1]:
        firsts, seconds = [a, *firsts], [b, *seconds]
        a, b = b, a + x
    loop = rabbet.jit(lambda xs: rabbet.scan(turn, (np.zeros(3), np.ones(3)), xs, reverse=True))
    assert_close(loop(xs), ((a, b), (np.array(firsts), np.array(seconds), xs)))


def test_a_scan_of_no_turns(executor):
    def function(xs):
        return rabbet.scan(lambda c, x: (c + x.sum(), x[:2]), 1.0, xs)

    for run in (function, rabbet.jit(function)):
        assert_close(run(np.zeros((0, 3))), (1, np.zeros((0, 2))))


def test_gradients_through_nested_loops_and_branches(executor):
    def function(x, w, unused_by_one_branch):
        def inner(h, _):
            h = rabbet.cond(
                h.sum() > 0, lambda: rabbet.tanh(h @ w), lambda: h * unused_by_one_branch
            )
            return h, h

        def outer(h, row):
            h, states = rabbet.scan(inner, h + row, length=2)
            return rabbet.sin(h @ w), states

        return rabbet.scan(outer, x[0], x, reverse=True)

    check_gradients(function, [normal(3, 1, 2), normal(2, 2), normal(2)], executor)


def test_while_loop_runs_as_long_as_the_data_says(executor):
    def grow(x, rate):
        return rabbet.while_loop(lambda x: x < 4, lambda x: x * rate, x, maximum_iterations=6)

    both = rabbet.jit(rabbet.value_and_grad(grow, 1))
    for start, turns in ((5.0, 0), (1.0, 4), (0.01, 6)):
        expected = (start * 1.5**turns, start * turns * 1.5 ** (turns - 1))
        assert_close(both(np.float32(start), np.float32(1.5)), expected)


def test_a_weight_gradient_is_one_product_after_the_loop():
    def function(w, xs):
        return rabbet.scan(lambda h, x: (rabbet.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    names = primitives_of(rabbet.grad(function), normal(3, 3), normal(7, 2, 3))
    assert [name for name in names if name in ("scan", "matmul")] == ["scan", "scan", "matmul"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: rabbet.cond(x[0] > 0, lambda: x, lambda: x[:2]), r"cond.*\(3,\).*\(2,\)"),
        (lambda x: rabbet.cond(x[0] > 0, lambda: x, lambda: (x, x)), "cond.*nest alike"),
        (lambda x: rabbet.cond(x > 0, lambda: x, lambda: x), r"cond.*one value.*\(3,\)"),
        (lambda x: rabbet.scan(lambda c, v: (c + v, v), np.int32(0), x), "scan.*int32.*float32"),
        (lambda x: rabbet.scan(lambda c, v: (c, v), 0, x, length=4), "scan.*length 4"),
        (lambda x: rabbet.while_loop(lambda c: c[0] < 9, lambda c: c[1:], x), r"\(3,\).*\(2,\)"),
    ],
)
def test_results_that_disagree_are_refused(function, message):
    with pytest.raises(rabbet.ShapeError, match=message):
        rabbet.jit(function)(normal(3))
