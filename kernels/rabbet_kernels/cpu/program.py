"""Encodes a plan as the table of integers that runtime.c walks, and runs it."""

import array
import ctypes
import enum
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from rabbet_kernels import reference
from rabbet_kernels.common.program import Addresses, Program, StepTimes, Storage, note_run, on_host
from rabbet_kernels.common.structs import define
from rabbet_kernels.common.workspaces import Demand, WorkspacePool
from rabbet_kernels.cpu.launch import Kernel, Launch
from rabbet_kernels.cpu.source import Source
from rabbet_kernels.ir.dtypes import ITEMSIZE, NAMES, NUMPY, Array, Shape
from rabbet_kernels.ir.memory import ALIGNMENT, Buffer, View
from rabbet_kernels.ir.plan import Branch, Call, Plan, Repeat, Step

Opcode = enum.IntEnum("Opcode", "END LAUNCH HOST SET JUMP JUMP_IF SWITCH POLL", start=0)
RUNTIME = Source(
    "\n".join(
        [
            *define({"_GNU_SOURCE": 1, **{op.name: op.value for op in Opcode}}),
            '#include "runtime.c"',
        ]
    ),
    ("-pthread",),
)
_WORTH_ALIGNING = 1 << 12
_ZERO_SLOT, _ARENA_SLOT = range(2)  # The plan's arguments follow, then the slots of its loops.

T = TypeVar("T")


def allocate(nbytes: int) -> tuple[Array, int]:
    """Aligned bytes, and their address."""
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    address = memory.ctypes.data
    start = -address % ALIGNMENT
    return memory[start : start + nbytes], address + start


def empty(shape: Shape, dtype: str) -> Array:
    nbytes = math.prod(shape) * ITEMSIZE[dtype]
    if nbytes < _WORTH_ALIGNING:
        return np.empty(shape, NUMPY[dtype])
    return allocate(nbytes)[0].view(NUMPY[dtype]).reshape(shape)


def place(value: Storage, copy: bool = False) -> Array:
    given = on_host(value)
    flags = given.flags
    if flags.c_contiguous and flags.aligned and not copy:
        return given
    placed = empty(given.shape, NAMES[given.dtype])
    placed[...] = given
    return placed


class _Encoder:
    def __init__(self, plan: Plan, functions: Mapping[Kernel, int]) -> None:
        self.functions = functions
        self.table: list[int] = []
        self.slots: dict[Buffer, int] = {
            buffer: slot for slot, buffer in enumerate((plan.arena, *plan.arguments), _ARENA_SLOT)
        }
        self.constants: dict[Buffer, int] = {}
        # By position in the table: a step that Python runs, and where to go on after it.
        self.host_calls: dict[int, tuple[Call, int]] = {}
        self.launches: dict[Step, int] = {}
        self.encode(plan.steps)
        self.table.append(Opcode.END)

    def address(self, view: View) -> tuple[int, int]:
        buffer, offset = view.locate()
        if buffer.constant is None:
            # An empty buffer has no place, and is never read.
            return self.slots.get(buffer, _ARENA_SLOT), offset
        if buffer not in self.constants:
            self.constants[buffer] = buffer.constant.ctypes.data
        return _ZERO_SLOT, self.constants[buffer] + offset

    def new_slot(self, buffer: Buffer) -> int:
        return self.slots.setdefault(buffer, _ARENA_SLOT + len(self.slots))

    def encode(self, steps: Sequence[Step]) -> None:
        for step in steps:
            start = len(self.table)
            if isinstance(step, Launch):
                views, self.launches[step] = (*step.reads, *step.writes), start
                function = self.functions[step.kernel]
                self.table += [Opcode.LAUNCH, function, step.tasks, len(views), len(step.args)]
                self.table += [number for view in views for number in self.address(view)]
                self.table += step.args
                if step.checks:
                    self.host_calls[start] = step.checks, len(self.table)
            elif isinstance(step, Call):
                self.table.append(Opcode.HOST)
                self.host_calls[start] = step, len(self.table)
            elif isinstance(step, Branch):
                self.encode_branch(step)
            else:
                assert isinstance(step, Repeat)
                self.encode_repeat(step)

    def encode_branch(self, branch: Branch) -> None:
        self.table += [Opcode.SWITCH, *self.address(branch.reads[0]), len(branch.cases)]
        targets, exits = len(self.table), []
        self.table += [0] * len(branch.cases)
        for i, case in enumerate(branch.cases):
            self.table[targets + i] = len(self.table)
            self.encode(case)
            self.table += [Opcode.JUMP, 0]
            exits.append(len(self.table) - 1)
        for position in exits:
            self.table[position] = len(self.table)

    def encode_repeat(self, repeat: Repeat) -> None:
        counter = self.new_slot(Buffer(0))
        for cursor in repeat.cursors:
            self.table += [Opcode.SET, self.new_slot(cursor), *self.address(cursor.sequence)]
        if isinstance(repeat.iterations, int):
            self.table += [Opcode.SET, counter, _ZERO_SLOT, repeat.iterations]
        self.table += [Opcode.JUMP, 0]  # To the test, which follows the body.
        body = len(self.table)
        if not isinstance(repeat.iterations, int):
            self.table.append(Opcode.POLL)
        self.encode(repeat.body)
        for cursor in repeat.cursors:
            slot = self.slots[cursor]
            self.table += [Opcode.SET, slot, slot, cursor.bytes_per_iteration]
        self.table += [Opcode.SET, counter, counter, -1]
        self.table[body - 1] = len(self.table)
        if isinstance(repeat.iterations, int):
            self.table += [Opcode.JUMP_IF, counter, body]
        else:
            self.table += [
                Opcode.SWITCH,
                *self.address(repeat.iterations),
                2,
                len(self.table) + 6,
                body,
            ]


class Runtime:
    """The entry point of runtime.c."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        run_plan = library["run_plan"]
        run_plan.argtypes, run_plan.restype = [ctypes.c_int64] * 6, ctypes.c_int64
        self.run_plan = functools.partial(run_plan, threads)
        self.scratch_bytes = ctypes.c_int64.in_dll(library, "scratch_bytes").value


class CpuProgram(Program):
    """Never changed once made. Each call has its own slots, which say where its memory is."""

    def __init__(
        self,
        plan: Plan,
        functions: Mapping[Kernel, int],
        runtime: Runtime,
        workspaces: WorkspacePool[tuple[Array, int]],
    ) -> None:
        encoder = _Encoder(plan, functions)
        self._table = array.array("q", encoder.table)
        self._loop_slots = [0] * (len(encoder.slots) - 1 - len(plan.arguments))
        self._host_calls = {
            position: (call, [encoder.address(v) for v in (*call.reads, *call.writes)], resume)
            for position, (call, resume) in encoder.host_calls.items()
        }
        self._constants = list(encoder.constants)  # The table holds their addresses.
        self._runtime, self._launches = runtime, encoder.launches
        # A workspace is the calling thread's scratch, and then the arena.
        self._workspaces = workspaces
        self._demand = Demand(runtime.scratch_bytes + plan.arena.nbytes)
        self._results = [(view.shape, view.dtype) for view in plan.results]

    def run(
        self, variables: Addresses, inputs: Sequence[Storage], wait: bool = True
    ) -> list[Array]:
        return self._run(variables, inputs, self._walk)[0]

    def run_timed(
        self, variables: Addresses, inputs: Sequence[Storage], steps: StepTimes | None
    ) -> tuple[list[Array], float]:
        return self._run(variables, inputs, functools.partial(self._timed_walk, steps))

    def _run(
        self, variables: Addresses, inputs: Sequence[Storage], walk: Callable[[Addresses, int], T]
    ) -> tuple[list[Array], T]:
        results = [empty(*result) for result in self._results]
        arguments = [*map(place, inputs), *results]
        workspace = self._workspaces.take(self._demand)
        try:
            _, scratch = workspace.memory
            slots = array.array("q", (0, scratch + self._runtime.scratch_bytes)) + variables
            slots.fromlist([x.ctypes.data for x in arguments] + self._loop_slots)
            return results, walk(slots, scratch)
        finally:
            self._workspaces.give_back(workspace)

    def _walk(
        self, slots: Addresses, scratch: int, clock: int = 0, calls: StepTimes | None = None
    ) -> None:
        memory, position = (self._table.buffer_info()[0], slots.buffer_info()[0], scratch), 0
        while (position := self._runtime.run_plan(*memory, position, clock)) >= 0:
            if self._table[position] == Opcode.POLL:
                position += 1
                continue
            (call, places, position), start = self._host_calls[position], time.perf_counter()
            _run_on_numpy(call, [slots[slot] + offset for slot, offset in places])
            if calls is not None:
                note_run(calls, call, start)

    def _timed_walk(self, steps: StepTimes | None, slots: Addresses, scratch: int) -> float:
        clock = np.zeros(0 if steps is None else len(self._table), np.int64)
        address = 0 if steps is None else clock.ctypes.data
        start = time.perf_counter()
        self._walk(slots, scratch, address, steps)
        seconds = time.perf_counter() - start
        if steps is not None:
            steps.update(
                {s: (clock[i] / 1e9, int(clock[i + 1])) for s, i in self._launches.items()}
            )
        return seconds


def _run_on_numpy(call: Call, addresses: Sequence[int]) -> None:
    arrays = list(map(_as_array, (*call.reads, *call.writes), addresses))
    inputs, outputs = arrays[: len(call.reads)], arrays[len(call.reads) :]
    results = reference.run(call.op, inputs, call.params, [v.dtype for v in call.writes])
    for output, result in zip(outputs, results):
        output[...] = result


def _as_array(view: View, address: int) -> Array:
    if view.size == 0:
        return empty(view.shape, view.dtype)
    before, nbytes = view.reach
    return view.as_array((ctypes.c_char * nbytes).from_address(address - before))
