import numpy as np
import pytest

import rabbet
import random_programs
from helpers import normal
from rabbet.compiler.pipeline import compile_graph
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.plan import walk


def plan_of(function, *args, updates=0):
    return compile_graph(rabbet.jit(function).graph(*args), updates, updates, CpuDevice())


@pytest.mark.parametrize("seed", range(0, 40, 4))
def test_random_programs_give_the_same_results_compiled(seed):
    random_programs.check(range(seed, seed + 4), length=12)


def test_an_optimizer_update_is_one_pass_in_place():
    weight, mean, variance = (rabbet.Variable(normal(30, 7, seed=i)) for i in range(3))

    def adam(grad):
        mean.assign_add((grad - mean) * 0.1)
        variance.assign_add((grad * grad - variance) * 0.01)
        weight.assign_sub(mean / (rabbet.sqrt(variance) + 1e-7))

    plan = plan_of(adam, normal(30, 7), updates=3)
    assert (len(plan.steps), plan.arena.nbytes) == (1, 0)


def test_state_is_written_only_after_the_last_check():
    v = rabbet.Variable(normal(50))

    def function(ids):
        v.assign(v * 2)
        return (v @ v) * v[ids]

    steps = list(walk(plan_of(function, np.arange(3), updates=1).steps))
    writes = [any(view.buffer.resolve()[0].is_state for view in step.writes) for step in steps]
    assert writes.index(True) > [step.may_fail for step in steps].index(True)


def test_the_arena_reuses_memory():
    def function(x, w):
        for _ in range(20):
            x = rabbet.tanh(x @ w)
        return x

    x = normal(64, 32)
    assert plan_of(function, x, normal(32, 32)).arena.nbytes == 2 * x.nbytes


def test_kernels_do_not_depend_on_sizes():
    def loss(x, w):
        return rabbet.nn.log_softmax(rabbet.nn.layer_norm(x) @ w).mean()

    def kernels(length):
        plan = plan_of(rabbet.grad(loss, 1), normal(4, length, 16), normal(16, 10))
        return {step.kernel for step in walk(plan.steps)}

    assert kernels(9) == kernels(23) == kernels(50)
