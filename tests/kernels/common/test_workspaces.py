"""The temporary memory that a device's programs share."""

import weakref

import numpy as np

from helpers import run_python
from rabbet_kernels.common.workspaces import Demand, WorkspacePool


def run_together(pool, *demands):
    """Weak references to the memory that simultaneous calls get."""
    taken = [pool.take(demand) for demand in demands]
    for workspace in taken:
        pool.give_back(workspace)
    return [weakref.ref(workspace.memory) for workspace in taken]


def test_the_memory_goes_with_the_program_that_it_was_sized_for():
    pool, small, large = WorkspacePool(np.empty), Demand(10), Demand(100)
    (first,), (second,) = run_together(pool, small), run_together(pool, large)
    assert first() is None and run_together(pool, small)[0]() is second()
    del large
    assert second() is None and run_together(pool, small)[0]().size == 10


def test_there_is_one_workspace_for_each_simultaneous_call():
    pool, demands = WorkspacePool(np.empty), [Demand(size) for size in range(1, 50)]
    seen = [memory for demand in demands for memory in run_together(pool, demand, demand, demand)]
    alive = {id(memory()): memory().size for memory in seen if memory() is not None}
    assert list(alive.values()) == [49] * 3


def test_small_calls_beside_a_large_one_keep_small_workspaces():
    pool, small, large = WorkspacePool(np.empty), Demand(10), Demand(100)
    run_together(pool, large, small)
    for _ in range(3):
        assert [memory().size for memory in run_together(pool, small, large)] == [10, 100]


def test_dropping_a_program_runs_no_python_that_could_swallow_an_interrupt():
    script = """
        import gc, sys, numpy as np, rabbet

        function = rabbet.jit(lambda x: (x @ x).sum(), executor="c")
        function(np.ones((9, 9)))
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and print(frame))
        del function
        gc.collect()
        sys.setprofile(None)
    """
    assert run_python(script).stdout == ""
