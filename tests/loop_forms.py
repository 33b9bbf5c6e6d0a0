"""Compares the bits of interpreted loops with those of compiled ones, on the very same plans."""

import array
import collections
import contextlib
import ctypes
import os
from typing import NamedTuple
from unittest import mock

import numpy as np

from rabbet_kernels.common.device import Use
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.cpu.launch import Launch
from rabbet_kernels.ir.dtypes import COMPLEX, FLOATS, NAMES, NUMPY
from rabbet_kernels.ir.plan import Plan


class Call(NamedTuple):
    device: CpuDevice
    plan: Plan
    state: list[np.ndarray]
    inputs: list[np.ndarray]
    outcome: list[np.ndarray]  # The results, and then the new state.


def _state(plan, addresses):
    contents = (ctypes.string_at(at, view.buffer.nbytes) for view, at in zip(plan.state, addresses))
    return [np.frombuffer(x, NUMPY[view.dtype]) for view, x in zip(plan.state, contents)]


@contextlib.contextmanager
def interpreted_calls():
    """Loops are interpreted, and the first call of each program that succeeds joins the list."""
    calls, load = [], CpuDevice.load

    def load_recording(device, plan, use=Use.STEP, allocate=None):
        program = load(device, plan, use, allocate)
        if use is Use.OP:  # An eager op's loops are never compiled.
            return program

        def run(variables, inputs, *args, **kwargs):
            given = _state(plan, variables), [np.array(x) for x in inputs]
            results = type(program).run(program, variables, inputs, *args, **kwargs)
            calls.append(
                Call(device, plan, *given, [*map(np.copy, results), *_state(plan, variables)])
            )
            del program.run
            return results

        program.run = run
        return program

    with (
        mock.patch.dict(os.environ, RABBET_LOOPS="interpreted"),
        mock.patch.object(CpuDevice, "load", load_recording),
    ):
        yield calls


def compile_together(calls):
    """Starting the compiler takes longer than a loop does, so one run of it serves many calls."""
    sources = collections.defaultdict(list)
    for device, plan, *_ in calls:
        launches = (step for step in plan.all_steps() if isinstance(step, Launch))
        sources[device] += (k.source for launch in launches for k in launch.kernels if k.bytecode)
    for device, own in sources.items():
        device.supply.cache.load(own)


def bits(x):
    """All NaNs count as one: which operand's an addition passes on is the C compiler's choice."""
    x = np.array(x, order="C").reshape(-1)
    if NAMES[x.dtype] in COMPLEX:
        x = x.view(x.real.dtype)
    if NAMES[x.dtype] in FLOATS:
        with np.errstate(invalid="ignore"):
            x[x != x] = np.nan
    return x.view(f"uint{8 * x.itemsize}")


def assert_same_compiled(calls):
    compile_together(calls)
    for device, plan, state, inputs, outcome in calls:
        with mock.patch.dict(os.environ, RABBET_LOOPS="compiled"):
            program = device.load(plan)
        state = [device.place(x, copy=True) for x in state]
        results = program.run(array.array("q", map(device.address_of, state)), inputs)
        for i, pair in enumerate(zip(outcome, [*results, *state], strict=True)):
            interpreted, compiled = map(bits, pair)
            if not np.array_equal(interpreted, compiled):
                message = f"Interpreted and compiled loops differ in output {i} of\n{plan}"
                np.testing.assert_array_equal(interpreted, compiled, message)
