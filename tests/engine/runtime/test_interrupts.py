"""After Ctrl-C, a step has happened wholly or not at all."""

import itertools
import linecache
import signal
import sys

import numpy as np
import pytest

import rabbet
from helpers import in_a_thread, run_python
from rabbet.core.state import transaction

WATCHED = (
    "core/state.py",
    "core/locks.py",
    "runtime/executors.py",
    "workspaces.py",
    "cuda/queue.py",
)


def interrupted(function, after_lines):
    """Whether a Ctrl-C, sent once Python has run that many lines, came before the end."""
    lines = itertools.count()

    def count(frame, event, _):
        if not frame.f_code.co_filename.endswith(WATCHED):
            return None
        # Python handles no signal between the end of a `with` block and the release of its lock,
        # nor between `finally` and the built-in call that follows it.
        before, line = (
            linecache.getline(frame.f_code.co_filename, frame.f_lineno + i) for i in (-1, 0)
        )
        is_safe = "with " in line or ("finally:" in before and ".pop(" in line)
        if event == "line" and not is_safe and next(lines) == after_lines:
            signal.raise_signal(signal.SIGINT)
        return count

    # A background job starts with this signal ignored.
    handler, previous = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(count)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
        signal.signal(signal.SIGINT, handler)
    return False


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_interrupt_at_any_line_leaves_all_writes_or_none(is_compiled, executor):
    variables = [rabbet.Variable(np.zeros(size)) for size in (20, 30, 40)]

    def step():
        with transaction():
            for variable in variables:
                variable.assign_add(1)

    for line in itertools.count():
        function = rabbet.jit(step) if is_compiled else step
        was_stopped = interrupted(function, line)
        # From another thread, which would wait for ever on a claim that was left behind.
        assert len(in_a_thread(lambda: {float(v.max()) for v in variables})) == 1
        if not was_stopped:
            break
    assert line > 20


def test_an_endless_compiled_loop_can_be_interrupted():
    script = """
        import signal, numpy as np, rabbet
        count = rabbet.Variable(0)

        @rabbet.jit
        def spin(x):
            count.assign_add(1)
            return rabbet.while_loop(lambda x: x > 0, lambda x: x * 1, x)

        spin(np.float32(0))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            spin(np.float32(1))
        except KeyboardInterrupt:
            print(int(count))
    """
    assert run_python(script, RABBET_EXECUTOR="c").stdout == "1\n"
