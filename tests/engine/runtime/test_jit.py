import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal
from rabbet.guards import cache


def test_the_graph_prints():
    def function(x):
        unused = rabbet.exp(x)  # noqa: F841
        return (x * 2 + x * 2).sum(0)

    assert str(rabbet.jit(function).graph(normal(2, 3))).splitlines() == [
        "graph(%0: float32[2, 3]):",
        "    %1: float32[2, 3] = multiply(%0, 2.0)",
        "    %2: float32[2, 3] = add(%1, %1)",
        "    %3: float32[1, 3] = reduce_sum(%2, axes=(0,))",
        "    %4: float32[3] = reshape(%3, shape=(3,))",
        "    return %4",
    ]


def test_python_runs_once_for_each_signature(monkeypatch):
    monkeypatch.setattr(cache, "MAX_TRACES", 3)
    traces = []

    @rabbet.jit
    def function(x, scale=1):
        traces.append((len(x), scale))
        return x * scale

    for size, scale in [(2, 1), (3, 1), (2, 1), (2, 1.0), (4, 1), (2, 1), (3, 1)]:
        assert function(np.ones(size, "int32"), scale=scale).dtype == f"{type(scale).__name__}32"
    # The last call traces again, because that signature was the one longest unused.
    assert traces == [(2, 1), (3, 1), (2, 1.0), (4, 1), (3, 1)]


def test_results_alias_neither_arguments_nor_later_results(executor):
    function = rabbet.jit(lambda x: (x, x.T, x + 1, x + 1))
    x = np.zeros((2, 2), "float32")
    first = function(x)
    x += 5
    function(x)
    assert [float(result.max()) for result in first] == [0, 0, 1, 1]


def test_a_value_read_from_a_variable_never_changes(executor):
    v = rabbet.Variable([1.0, 2.0])
    step = rabbet.jit(lambda: v.assign(v * 2))
    seen = []
    for _ in range(3):
        step()
        seen.append(np.asarray(v.value))
    v.assign([0.0, 1.0])
    step()
    assert [x.tolist() for x in (*seen, v)] == [[2, 4], [4, 8], [8, 16], [0, 2]]


def test_updates_that_read_each_other_see_the_old_values(executor):
    a, b, c = (rabbet.Variable(normal(9, 9, seed=i)) for i in range(3))

    @rabbet.jit
    def step():
        old_a, old_b, old_c = a.value, b.value, c.value
        a.assign(old_b)
        b.assign(old_a.T + old_b)
        c.assign(old_c[::-1] + old_c.sum(0))
        return old_c @ old_a

    x, y, z = (v.numpy() for v in (a, b, c))
    for _ in range(2):
        product, x, y, z = z @ x, y, x.T + y, z[::-1] + z.sum(0)
        assert_close([step(), a.value, b.value, c.value], [product, x, y, z])


def test_variables_and_methods_can_be_passed(executor):
    class Counter:
        @rabbet.jit
        def bump(self, variable):
            variable.assign_add(1)
            return "done", variable

    counter, first, second = Counter(), rabbet.Variable(0), rabbet.Variable(10)
    results = [counter.bump(v) for v in (first, second, first)]
    assert [(word, int(value)) for word, value in results] == [
        ("done", 1),
        ("done", 11),
        ("done", 2),
    ]


def test_a_traced_tensor_has_no_value():
    with pytest.raises(rabbet.TracingError, match="`cond` or `where`"):
        rabbet.jit(lambda x: x if x > 0 else -x)(np.float32(1))


def test_a_tensor_that_escapes_its_trace_says_so():
    leaked = []
    rabbet.jit(lambda x: leaked.append(x + 1))(np.float32(1))
    for use in (lambda: leaked[0] + 1, rabbet.jit(lambda: leaked[0] + 1)):
        with pytest.raises(rabbet.TracingError, match="after its trace had ended"):
            use()


def test_a_long_chain_needs_no_recursion(executor):
    def function(x):
        for _ in range(3000):
            x = x * 1.0001
        return x.sum()

    assert_close(rabbet.jit(rabbet.grad(function))(normal(20)), np.full(20, 1.0001**3000), 1e-3)


def test_threads_share_compiled_functions_and_lose_no_update():
    total = rabbet.Variable(0.0)

    def function(x):
        total.assign_add(1)
        return rabbet.tanh(x @ x.T) @ x

    step = rabbet.jit(function, executor="c")

    def work(thread):
        x = normal(8 + thread, 8)
        for _ in range(50):
            assert_close(step(x), np.tanh(x @ x.T) @ x, 1e-4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert float(total) == 200
