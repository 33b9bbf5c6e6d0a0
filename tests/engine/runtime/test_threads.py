"""Calls from several threads run side by side, and give what they would give alone."""

import itertools
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rabbet
from helpers import in_a_thread, normal, run_python
from rabbet.core.locks import Claim, claiming
from rabbet.core.state import Cell, snapshot, transaction
from rabbet.numerics.linalg import qr
from rabbet_kernels import reference
from rabbet_kernels.cpu.device import CpuDevice

SCRIPT = Path(__file__).with_name("threads_and_forks.py").read_text("utf-8")


@pytest.mark.parametrize("name", ["c", "numpy"])
def test_threads_forks_and_training_at_once(name):
    assert run_python(SCRIPT, RABBET_EXECUTOR=name, RABBET_NUM_THREADS="6").stdout == "121 121\n"


def under_thread_sanitizer(script):
    library = subprocess.check_output(["gcc", "-print-file-name=libtsan.so"], text=True).strip()
    return run_python(
        "import os; del os.environ['LD_PRELOAD']  # The compiler needs none.\n" + script,
        check=False,
        # Older sanitizers cannot place their memory under the address randomization of new kernels.
        launcher=["setarch", "--addr-no-randomize"],
        LD_PRELOAD=library,
        TSAN_OPTIONS="die_after_fork=0 halt_on_error=1",
        CC="gcc -fsanitize=thread",
        RABBET_LOOPS="compiled",
        RABBET_EXECUTOR="c",
        RABBET_NUM_THREADS="6",
        OPENBLAS_NUM_THREADS="1",
    )


def test_thread_sanitizer_finds_no_race():
    done = under_thread_sanitizer(SCRIPT)
    assert (done.stdout, done.returncode) == ("121 121\n", 0), done.stderr


def test_thread_sanitizer_finds_the_race_when_claims_are_ignored():
    planted = "import rabbet.core.locks as l; l.Claim.conflicts_with = lambda *_: False\n"
    assert "ThreadSanitizer: data race" in under_thread_sanitizer(planted + SCRIPT).stderr


@pytest.mark.parametrize("name", ["c", "numpy"])
def test_calls_go_on_while_another_is_stopped_in_the_middle_of_its_plan(name, monkeypatch):
    shared, seed = rabbet.Variable(normal(40, 40)), rabbet.Variable(0)
    other = rabbet.Variable(0.0)

    def slow(x):
        seed.assign_add(1)
        return qr(x @ shared)[0] * 2

    from_inside, run = [], reference.run
    quick = rabbet.jit(lambda x: (other.assign_add(1), x @ shared)[1], executor=name)

    def pausing(op, *args):
        if op == "qr":
            from_inside.append(in_a_thread(lambda: quick(normal(70, 40))))
        return run(op, *args)

    slow = rabbet.jit(slow, executor=name)
    expected = slow(normal(40, 40)), quick(normal(70, 40))
    monkeypatch.setattr(reference, "run", pausing)
    np.testing.assert_array_equal(slow(normal(40, 40)), expected[0])
    np.testing.assert_array_equal(from_inside, [expected[1]])


def test_threads_get_the_same_bits_as_alone(executor):
    weights = rabbet.Variable(normal(64, 64))

    @rabbet.jit
    def function(xs):
        return rabbet.scan(lambda h, x: (rabbet.tanh(h @ weights + x), h), xs[0], xs)[1]

    inputs = [normal(4, 20 + 30 * (i % 3), 64, seed=i) for i in range(24)]
    alone = [function(x).numpy() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        for result, expected in zip(pool.map(function, inputs), alone):
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_snapshot_sees_all_of_a_step_or_none(is_compiled, executor):
    a, b, c = (rabbet.Variable(np.zeros(20)) for _ in range(3))

    def step():
        with transaction():
            a.assign_add(1), b.assign_add(1)

    step = rabbet.jit(step) if is_compiled else step
    step()
    with snapshot():
        assert c.max() == 0
        in_a_thread(step)  # It has read neither, so it sees this step.
        assert a.max() == 2
        in_a_thread(lambda: (step(), step()))
        assert a.max() == b.max() == 2
        step()  # Its own writes show.
        assert a.max() == b.max() > 2


def test_an_eager_gradient_survives_a_step_in_another_thread(executor):
    v = rabbet.Variable(np.full(20, 3.0))
    step = rabbet.jit(lambda: v.assign_add(1))

    def loss(_):
        first = v.value
        in_a_thread(step)
        return (first * v).sum()

    np.testing.assert_array_equal(rabbet.grad(loss)(v), np.full(20, 6))
    assert v.max() == 4


def test_a_step_binds_again_only_the_variables_that_moved(monkeypatch):
    variables = [rabbet.Variable(np.zeros(3)) for _ in range(10)]
    step = rabbet.jit(lambda: [v.assign_add(1) for v in variables], executor="c")
    step()
    bound, address_of = [], CpuDevice.address_of
    monkeypatch.setattr(CpuDevice, "address_of", lambda *a: bound.append(1) or address_of(*a))
    step()
    rabbet.Variable(0).assign(1)
    variables[3].assign(np.ones(3))
    step()
    assert len(bound) == 1
    assert [int(v[0]) for v in variables] == [3, 3, 3, 2, *[3] * 6]


def test_only_a_long_step_starts_a_second_thread():
    script = """
        import os, time, numpy as np, rabbet

        for size in (200, 2000):
            rabbet.jit(rabbet.negative)(np.ones((size, size), "float32"))
            time.sleep(0.2)  # The thread that ran the compiler stays listed for a moment.
            print(len(os.listdir("/proc/self/task")))
    """
    settings = {"RABBET_EXECUTOR": "c", "RABBET_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    assert run_python(script, **settings).stdout.split() == ["1", "2"]


def test_a_value_read_while_a_request_binds_the_variable_never_changes():
    v = rabbet.Variable(np.zeros(20))
    step = rabbet.jit(lambda: v.assign_add(1), executor="c")

    def request_with_a_read_at(line):
        """The tensors that another thread reads before that line of `place`, if it has one."""
        lines, seen = itertools.count(), []

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                seen.append(in_a_thread(lambda: v.value))
            return trace if frame.f_code is Cell.place.__code__ else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            rabbet.jit(lambda: v + 1, executor="c")()
        finally:
            sys.settrace(previous)
        return seen

    for line in itertools.count():
        step()
        seen = request_with_a_read_at(line)
        step()
        if not seen:
            break
        assert seen[0].max() == v.max() - 1
    assert line > 2


def test_memory_that_a_reader_replaces_lasts_until_running_calls_end():
    v = rabbet.Variable(np.zeros((20, 30)))
    v.assign(v.value[:, ::-1])  # Strided, so a program needs a copy.
    memory = weakref.ref(v.value.array)

    def running_call(step):
        in_a_thread(rabbet.jit(lambda: v + step, executor="c"))
        return memory() is not None

    assert claiming(Claim.on([v._cell]), running_call)(1)
    assert memory() is None
