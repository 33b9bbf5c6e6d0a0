"""Encodes a plan as the table of integers that runtime.c walks, and runs it."""

import ctypes
import enum
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rabbet_kernels import reference
from rabbet_kernels.common.device import Arena, Claim, Program, Storage, note_run, on_host
from rabbet_kernels.cpu.launch import Kernel, Launch
from rabbet_kernels.ir.dtypes import ITEMSIZE, NAMES, NUMPY, Array, Shape
from rabbet_kernels.ir.memory import ALIGNMENT, Buffer, View
from rabbet_kernels.ir.plan import Branch, Call, Plan, Repeat, Step

# In the order of runtime.c's enum.
Opcode = enum.IntEnum("Opcode", "END LAUNCH HOST SET JUMP JUMP_IF SWITCH POLL", start=0)
_OUT_OF_MEMORY = -2
_WORTH_ALIGNING = 1 << 12
_ZERO_SLOT, _ARENA_SLOT, _FIRST_ARGUMENT_SLOT = range(3)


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
    array = on_host(value)
    flags = array.flags
    if flags.c_contiguous and flags.aligned and not copy:
        return array
    placed = empty(array.shape, NAMES[array.dtype])
    placed[...] = array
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


class CpuProgram(Program):
    def __init__(
        self,
        plan: Plan,
        functions: Mapping[Kernel, int],
        run_plan: Callable[[int, int, int, int], int],
        arena: Arena[tuple[Array, int]],
    ) -> None:
        encoder = _Encoder(plan, functions)
        self._table = np.array(encoder.table, np.int64)
        self._slots = (ctypes.c_int64 * (_ARENA_SLOT + len(encoder.slots)))()
        self._addresses = self._table.ctypes.data, ctypes.addressof(self._slots)
        self._host_calls = {
            position: (call, [encoder.address(v) for v in (*call.reads, *call.writes)], resume)
            for position, (call, resume) in encoder.host_calls.items()
        }
        self._constants = list(encoder.constants)  # The table holds their addresses.
        self._run_plan, self._launches = run_plan, encoder.launches
        self._arena, self._claim = arena, Claim(plan.arena.nbytes)
        self._first_input = _FIRST_ARGUMENT_SLOT + len(plan.state)
        self._results = [(view.shape, view.dtype) for view in plan.results]

    def _point_at(self, first: int, arrays: Sequence[Any]) -> None:
        self._slots[first : first + len(arrays)] = [array.ctypes.data for array in arrays]

    def bind(self, state: Sequence[Storage]) -> None:
        self._point_at(_FIRST_ARGUMENT_SLOT, state)

    def _prepare(self, inputs: Sequence[Storage]) -> tuple[list[Array], list[Array], Array]:
        """The results to be, and the other memory that has to stay alive during the run."""
        placed, results = list(map(place, inputs)), [empty(*result) for result in self._results]
        self._point_at(self._first_input, placed + results)
        memory, self._slots[_ARENA_SLOT] = self._arena.reserve(self._claim)
        return results, placed, memory

    def _walk(self, clock: int = 0, calls: dict[Step, tuple[float, int]] | None = None) -> None:
        position = 0
        while (position := self._run_plan(*self._addresses, position, clock)) >= 0:
            if self._table[position] == Opcode.POLL:
                position += 1
                continue
            (call, addresses, position), start = self._host_calls[position], time.perf_counter()
            self._run_on_numpy(call, addresses)
            if calls is not None:
                note_run(calls, call, start)
        if position == _OUT_OF_MEMORY:
            raise MemoryError("There is not enough memory to start the C executor.")

    def run(self, inputs: Sequence[Storage], wait: bool = True) -> list[Array]:
        held = self._prepare(inputs)
        self._walk()
        return held[0]

    def run_timed(
        self, inputs: Sequence[Storage], steps: dict[Step, tuple[float, int]] | None
    ) -> tuple[list[Array], float]:
        held = self._prepare(inputs)
        clock = None if steps is None else np.zeros_like(self._table)
        start = time.perf_counter()
        self._walk(0 if clock is None else clock.ctypes.data, steps)
        seconds = time.perf_counter() - start
        if steps is not None and clock is not None:
            steps.update(
                {s: (clock[i] / 1e9, int(clock[i + 1])) for s, i in self._launches.items()}
            )
        return held[0], seconds

    def _run_on_numpy(self, call: Call, addresses: Sequence[tuple[int, int]]) -> None:
        views = (*call.reads, *call.writes)
        arrays = [self._as_array(view, *address) for view, address in zip(views, addresses)]
        inputs, outputs = arrays[: len(call.reads)], arrays[len(call.reads) :]
        results = reference.run(call.op, inputs, call.params, [v.dtype for v in call.writes])
        for output, result in zip(outputs, results):
            output[...] = result

    def _as_array(self, view: View, slot: int, offset: int) -> Array:
        if view.size == 0:
            return empty(view.shape, view.dtype)
        before, nbytes = view.reach
        address = self._slots[slot] + offset - before
        return view.as_array((ctypes.c_char * nbytes).from_address(address))
