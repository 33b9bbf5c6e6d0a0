"""A step leaves a loop only together with all that it reads."""

import numpy as np
import pytest

import rabbet
from helpers import assert_close, exact, normal
from rabbet import nn
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.ir.plan import Repeat, walk


def repeated(body, start, times=3):
    return rabbet.scan(lambda c, _: (body(c), ()), start, rabbet.arange(times))[0]


def plain(c, w):
    return repeated(lambda c: c @ w, c)


def nested(c, w):
    return repeated(lambda c: repeated(lambda c: c @ w, c, 2), c, 2)


def changed_by_the_outer_loop(c, w):
    def outer(c):
        scaled = w * rabbet.tanh(c[0, 0])
        return repeated(lambda c: c @ scaled, c, 2) + 1

    return repeated(outer, c)


def in_a_branch(c, w):
    return repeated(lambda c: rabbet.cond(c[0, 0] > 0, lambda: -abs(c @ w), lambda: abs(c)), c)


def made_in_the_body(c, w):
    return repeated(lambda c: c @ (w - w.mean(0) / 2).T, c)


def also_an_output(c, w):
    def body(c, _):
        halved = w / 2
        return c @ halved, halved

    return rabbet.scan(body, c, rabbet.arange(3))


@pytest.mark.parametrize(
    "loop",
    [plain, nested, changed_by_the_outer_loop, in_a_branch, made_in_the_body, also_an_output],
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-4), ("float16", 1e-2)]
)
def test_a_loop_multiplies_by_a_broadcast_matrix(loop, dtype, tolerance):
    def function(c, v):
        return loop(c, rabbet.broadcast_to(v, (512, 512)))

    compiled = rabbet.jit(function, executor="c")
    for seed in range(2):  # The second run must not find what the first has left behind.
        c, v = abs(normal(2, 512, seed=seed)), abs(normal(512, seed=seed)) / 512
        arguments = exact(c.astype(dtype)), exact(v.astype(dtype))
        assert_close(compiled(*arguments), function(*arguments), tolerance)


def test_a_sum_starts_afresh_and_a_padded_input_is_copied_in_every_iteration(executor):
    def function(x, kernel):
        def body(x):
            y = nn.conv(x, kernel[::-1], padding="same")
            return y / abs(y).sum((1, 2), keepdims=True) + kernel.sum()

        return repeated(body, x)

    x, kernel = exact(normal(2, 16, 16, 16)), exact(normal(3, 3, 16, 16))
    assert_close(rabbet.jit(function)(x, kernel), function(x, kernel))


@pytest.mark.parametrize(
    ("dtype", "kernel"), [("float32", "contract"), ("bfloat16", "contract_halves")]
)
def test_a_weight_is_widened_and_packed_outside_nested_loops(dtype, kernel):
    arguments = [rabbet.tensor(normal(*shape), dtype) for shape in ((4, 70), (70, 70))]
    plan = compile_graph(rabbet.jit(nested).graph(*arguments), 0, 0, devices.cpu())
    (outer,) = (step for step in plan.steps if isinstance(step, Repeat))
    inside = list(walk(outer.body))
    assert max(view.size for step in inside for view in step.writes) == 4 * 70
    (product,) = (s for s in inside if not s.blocks and s.kernel.name == kernel)
    assert len(product.reads[1].shape) == 3


def shuffled(times, x, order, w):
    def body(carry):
        return carry[0] + 1, rabbet.take(carry[1], order.astype("int32"), 1) @ rabbet.tanh(w)

    return rabbet.while_loop(lambda carry: carry[0] < times, body, (rabbet.tensor(0), x))[1]


def test_an_open_loop_checks_fixed_indices_once_and_only_if_it_starts(executor):
    x, w, order = normal(2, 4), normal(4, 4), np.array([3, 1, 0, 2], "float32")
    compiled = rabbet.jit(shuffled)

    def run(times, order):
        return compiled(*map(rabbet.tensor, (times, x, order, w)))

    assert_close(run(2, order), (x[:, [3, 1, 0, 2]] @ np.tanh(w))[:, [3, 1, 0, 2]] @ np.tanh(w))
    assert_close(run(0, order + 1), x)
    with pytest.raises(ValueError, match="index 4 is out of range for size 4"):
        run(1, order + 1)


@pytest.mark.parametrize(("width", "leaves"), [(64, True), (256, False)])
def test_only_small_results_leave_an_open_loop(width, leaves):
    arrays = 3, normal(2, width), normal(width), normal(width, width)
    graph = rabbet.jit(shuffled).graph(*map(rabbet.tensor, arrays))
    (loop,) = (
        s for s in walk(compile_graph(graph, 0, 0, devices.cpu()).steps) if type(s) is Repeat
    )
    assert not any(step.may_fail for step in loop.body)
    assert all(view.size < width * width for step in loop.body for view in step.writes) == leaves
