"""Loops are compiled in the background, and no step, exit or fork waits for that."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from helpers import run_python
from rabbet_kernels.cpu import prebuild

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(sys.platform == "win32", reason="its compiler is a shell script"),
    pytest.mark.xdist_group("background"),
]

# It notes its process and that of a child, and then waits until the gate is open.
GATED_COMPILER = """#!/bin/sh
(until [ -e "$FOLDER/gate" ]; do sleep 0.02; done) &
echo half > "$TMPDIR/partial.o"
echo $$ $! >> "$FOLDER/runs"
wait
exec cc "$@"
"""
START = """
import os, pathlib, signal, sys, time, warnings
import numpy as np, rabbet
from rabbet.compiler.pipeline import compile_graph
from rabbet.runtime import devices
from rabbet_kernels.common.program import NO_VARIABLES
from rabbet_kernels.cpu import background, interpreter, swapping

background.WORTH_COMPILING = swapping.WORTH_COMPILING = int(os.environ["WORTH_COMPILING"])
warnings.simplefilter("always")
folder, device = pathlib.Path(os.environ["FOLDER"]), devices.cpu()
x = np.linspace(-3, 3, 5000, dtype="float32")
plan = compile_graph(rabbet.jit(lambda x: (x * rabbet.tanh(x)).sum()).graph(x), 0, 0, device)
program = device.load(plan)
(kernel,) = interpreter.stand_ins(device.target, plan.steps).values()
stand_in = device.supply.functions([kernel])[kernel]

def step():
    (total,) = program.run(NO_VARIABLES, [x])
    assert abs(total / (x * np.tanh(x)).sum(dtype="float64") - 1) < 1e-6
    return total.tobytes()

def is_compiled():
    return stand_in not in program._table

def until(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError

def runs():
    return len((folder / "runs").read_text().splitlines())

first = step()
"""


@pytest.fixture(scope="module")
def with_library(tmp_path_factory):
    """Code that gives a checkout with no prebuilt library one, with just what a loop needs."""
    if prebuild.present_library():
        return ""
    code = f"""
        import pathlib
        from rabbet_kernels.cpu import catalogue, instruction_sets, interpreter, prebuild, prebuilt
        catalogue.libraries = lambda: [interpreter.LIBRARY]
        prebuilt.FOLDER = pathlib.Path({str(tmp_path_factory.mktemp("library"))!r})
        if not prebuild.present_library():
            prebuild.build_into_package(prebuild.system_builder(instruction_sets.supported()[0]))
    """
    run_python(code, CC=None)
    return textwrap.dedent(code)


@pytest.fixture
def run(with_library, tmp_path):
    compiler = tmp_path / "gated cc"
    compiler.write_text(GATED_COMPILER)
    compiler.chmod(0o755)
    (tmp_path / "temporary").mkdir()
    (tmp_path / "runs").touch()

    def run(code, **options):
        folders = {"FOLDER": "", "RABBET_CACHE_DIR": "cache", "TMPDIR": "temporary"}
        settings = {name: str(tmp_path / folder) for name, folder in folders.items()}
        settings |= {"CC": str(compiler), "RABBET_LOOPS": None, "WORTH_COMPILING": "1"}
        return run_python(with_library + START + textwrap.dedent(code), **settings | options)

    return run


def is_running(pid):
    """A zombie has ended, and only waits for a container's first process to notice."""
    if Path("/proc/self").exists():
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False
    return not subprocess.run(["kill", "-0", pid], capture_output=True).returncode


def assert_nothing_is_left(folder):
    pids = (folder / "runs").read_text().split()
    assert pids
    for _ in range(3000):
        if not (left := [*filter(is_running, pids), *os.listdir(folder / "temporary")]):
            break
        time.sleep(0.01)
    assert not left
    assert all(path.is_file() for path in folder.glob("cache/*/*"))


def test_steps_go_on_until_the_loop_arrives_and_the_next_process_has_it_at_once(run, tmp_path):
    code = """
        until(runs)
        assert step() == first and not is_compiled()
        compiler = int((folder / "runs").read_text().split()[0])
        until(lambda: os.getpriority(os.PRIO_PROCESS, compiler) >= min(os.nice(0) + 1, 19))
        (folder / "gate").touch()
        until(lambda: step() != first or is_compiled())
        assert step() == first
    """
    assert not run(code).stderr
    assert_nothing_is_left(tmp_path)
    (tmp_path / "gated cc").unlink()
    run("assert is_compiled()")
    run("assert not is_compiled()", RABBET_LOOPS="interpreted")


def test_no_compiler_starts_until_all_programs_together_have_done_enough_work(run):
    code = """
        import threading
        background._PLANS_WORTH_COMPILING = 100
        others, once = [device.load(plan) for _ in range(8)], program._swapper._work
        device._background.work = once
        background.WORTH_COMPILING = swapping.WORTH_COMPILING = 10 * once
        for other in others:
            other.run(NO_VARIABLES, [x])
        assert once >= len(x) and "rabbet-compiler" not in {t.name for t in threading.enumerate()}
        assert runs() == 0 and step() == first
        until(runs)
    """
    assert not run(code, WORTH_COMPILING=str(10**12)).stderr


def test_a_loop_with_little_of_the_work_waits_for_a_later_compiler(run):
    code = """
        (folder / "gate").touch()
        until(lambda: step() and is_compiled())
        loops = rabbet.jit(lambda x: (rabbet.exp(x), rabbet.sin(x[:30]))).graph(np.tile(x, 200))
        both = device.load(compile_graph(loops, 0, 0, device))
        waiting = set()
        def is_done():
            both.run(NO_VARIABLES, [np.tile(x, 200)])
            waiting.add(len(both._swapper._interpreted))
            return not both._swapper.is_worth_a_look
        until(is_done)
        assert waiting == {2, 1}
        both.settle()
        assert not both._swapper._interpreted
    """
    assert not run(code).stderr


def test_a_heavy_plan_starts_the_compiler_before_its_first_run(run):
    code = """
        enough = swapping._EXPECTED_RUNS * program._swapper._work // swapping._WORTH_A_CORE
        for limit, is_started in (2 * enough, False), (enough, True):
            background.WORTH_COMPILING = swapping.WORTH_COMPILING = limit
            device._background.work = 0
            device.load(plan)
            assert bool(device._background._job) == is_started
            assert device._background._lent_cores.value == is_started
    """
    assert not run(code, WORTH_COMPILING=str(10**12)).stderr


def test_a_training_step_counts_on_more_runs_than_a_prediction(run):
    code = """
        runs_needed = 4 * swapping._EXPECTED_RUNS
        limit = runs_needed * program._swapper._work // swapping._WORTH_A_CORE
        background.WORTH_COMPILING = swapping.WORTH_COMPILING = limit
        total = rabbet.Variable(np.float32(0))
        rabbet.jit(lambda x: (x * rabbet.tanh(x)).sum())(x)
        assert not device._background._job
        rabbet.jit(lambda x: total.assign((x * rabbet.tanh(x)).sum()))(x)
        assert device._background._job
    """
    assert not run(code, WORTH_COMPILING=str(10**12)).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.parametrize("way_back", ["done", "failed", "forked"])
def test_a_program_that_has_waited_long_enough_lends_the_compiler_a_core(run, way_back):
    code = f"""
        import threading
        warnings.simplefilter("ignore")
        os.environ["RABBET_LOOPS"] = "interpreted"
        large = np.tile(x, 400)
        function = rabbet.jit(rabbet.tanh)
        def workers_after_a_large_step():
            before = set(os.listdir("/proc/self/task"))
            function(large)
            return len(set(os.listdir("/proc/self/task")) - before)
        limit = 100 * program._swapper._work
        background.WORTH_COMPILING = swapping.WORTH_COMPILING = limit
        calls = 0
        while not device._background._lent_cores.value:
            calls += step() == first
            assert calls <= 100 * (swapping._WORTH_A_CORE + 1)
        assert calls >= 100 * swapping._WORTH_A_CORE - 1
        until(runs)
        assert workers_after_a_large_step() == 0
        if {way_back == "forked"}:
            if not (child := os.fork()):
                os._exit(workers_after_a_large_step())
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
            sys.exit()
        if {way_back == "failed"}:
            os.killpg(int((folder / "runs").read_text().split()[0]), signal.SIGKILL)
        (folder / "gate").touch()
        until(lambda: threading.active_count() == 1)
        assert workers_after_a_large_step() == 1
    """
    assert not run(code, RABBET_NUM_THREADS="2", WORTH_COMPILING=str(10**12)).stderr


def test_many_new_plans_start_the_compiler_too(run):
    code = "[device.load(plan).run(NO_VARIABLES, [x]) for _ in range(5)]; until(runs)"
    assert not run(code, WORTH_COMPILING=str(10**12)).stderr


def test_a_starting_compiler_holds_no_lock_of_a_file_that_was_closed_after_the_step(run):
    """HDF5 locks its files, so `load_weights` would fail right after `save_weights`."""
    code = """
        import fcntl, functools, subprocess
        def linger():
            (folder / "forked").touch()
            time.sleep(0.3)
        subprocess.Popen = functools.partial(subprocess.Popen, preexec_fn=linger)
        with open(folder / "weights", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            device._background.work = background.WORTH_COMPILING
            step()
            until((folder / "forked").exists)
        with open(folder / "weights") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    """
    assert not run(code, WORTH_COMPILING=str(10**12)).stderr


@pytest.mark.parametrize("error", ["RuntimeError", "KeyboardInterrupt"])
def test_a_compiler_that_no_thread_waits_for_gives_way_to_another(run, tmp_path, error):
    code = f"""
        import contextlib, threading, unittest.mock
        device._background.work = background.WORTH_COMPILING
        with unittest.mock.patch.object(threading.Thread, "start", side_effect={error}) as start:
            with contextlib.suppress(KeyboardInterrupt):
                step()
        assert start.called and not os.listdir(folder / "temporary")
        (folder / "gate").touch()
        device._background.work = background.WORTH_COMPILING
        until(lambda: step() == first and is_compiled())
    """
    assert not run(code, WORTH_COMPILING=str(10**12)).stderr
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("ending", "last_words"),
    [
        ("", []),
        ("os._exit(0)", []),
        ("os.kill(os.getpid(), signal.SIGKILL)", []),
        ("os.killpg(0, signal.SIGTERM)", []),
        ("os.killpg(0, signal.SIGINT); time.sleep(60)", ["KeyboardInterrupt"]),
    ],
)
def test_any_ending_stops_the_compiler_and_removes_its_files(run, tmp_path, ending, last_words):
    own_group = "os.setpgid(0, 0); signal.signal(signal.SIGINT, signal.default_int_handler)"
    done = run(f"{own_group}; until(runs); print('ready', flush=True); {ending}", check=False)
    assert (done.stdout, done.stderr.splitlines()[-1:]) == ("ready\n", last_words)
    assert_nothing_is_left(tmp_path)
    assert not [*tmp_path.glob("cache/*/*")]


def test_the_compiler_outlasts_a_ctrl_c_that_is_caught(run):
    code = """
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, lambda *_: (folder / "gate").touch())
        until(runs)
        os.killpg(0, signal.SIGINT)
        until(lambda: step() and is_compiled())
    """
    assert not run(code).stderr


def test_forked_children_leave_the_parents_compiler_alone_and_start_their_own(run, tmp_path):
    code = """
        warnings.filterwarnings("ignore", ".*multi-threaded")
        until(runs)
        if not (child := os.fork()):
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0 and runs() == 1
        if not (child := os.fork()):
            assert step() == first
            until(lambda: runs() == 2)
            (folder / "gate").touch()
            until(lambda: step() == first and is_compiled())
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0  # `os.wait` may get a process of the compiler's job.
        until(lambda: step() == first and is_compiled())
    """
    assert not run(code).stderr
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(("compiler", "warnings"), [("false", 1), ("true", 1), ("no-such-cc", 0)])
@pytest.mark.parametrize("form", ["auto", "compiled"])
def test_the_interpreter_goes_on_without_a_working_compiler(run, compiler, warnings, form):
    code = """
        program.settle()
        assert rabbet.jit(lambda x: x * 3 - 1)(np.ones(9)).tolist() == [2] * 9
        assert step() == first and not is_compiled()
    """
    errors = run(code, CC=compiler, RABBET_LOOPS=form).stderr
    assert errors.count("Warning") == errors.count("go on interpreting") == warnings


def test_a_timed_run_and_the_setting_wait_for_the_compiler(run, tmp_path):
    code = """
        until(runs)
        os.environ["FOLDER"] = str(folder / "open")  # The job that has started never ends.
        program.run_timed(NO_VARIABLES, [x], None)
        assert is_compiled()
    """
    (tmp_path / "open").mkdir()
    (tmp_path / "open/gate").touch()
    assert not run(code, TMPDIR=str(tmp_path)).stderr
    assert_nothing_is_left(tmp_path)
    run("assert is_compiled()", RABBET_LOOPS=" Compiled", CC=None)


def test_loops_arrive_without_a_cache_too(run, tmp_path):
    (tmp_path / "cache").touch()
    (tmp_path / "gate").touch()
    assert not run("until(lambda: step() == first and is_compiled())").stderr
    assert_nothing_is_left(tmp_path)


def test_a_bad_setting_is_named(run):
    errors = run("", check=False, RABBET_LOOPS="fast").stderr
    assert (
        "ValueError: RABBET_LOOPS must be one of auto, interpreted, compiled, not 'fast'" in errors
    )
