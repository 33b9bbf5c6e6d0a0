"""A plan on the CPU, and one call of it."""

import array
import ctypes
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rabbet_kernels import reference
from rabbet_kernels.common.program import Addresses, Program, StepTimes, Storage, note_run
from rabbet_kernels.common.structs import define
from rabbet_kernels.common.workspaces import Demand, WorkspacePool
from rabbet_kernels.cpu.arrays import Allocate, allocator, place
from rabbet_kernels.cpu.background import Background
from rabbet_kernels.cpu.encoding import Encoder, Opcode, Slot
from rabbet_kernels.cpu.lanes import threads_worth_using
from rabbet_kernels.cpu.launch import Kernel
from rabbet_kernels.cpu.source import Source
from rabbet_kernels.cpu.swapping import Swapper
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import NUMPY, Array
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Plan, Repeat, walk

RUNTIME = Source(
    "\n".join(
        [
            *define({"_GNU_SOURCE": 1, **{op.name: op.value for op in Opcode}}),
            *define({f"{slot.name}_SLOT": slot.value for slot in Slot}),
            '#include "runtime.c"',
        ]
    ),
    ("-pthread",),
)
_SCRATCH, _FIRST_ARRAY = int(Slot.SCRATCH), Slot.ARENA + 1


def _has_only_small_steps(plan: Plan) -> bool:
    """Whether no step is worth a second thread. In a loop, each thread may keep to its own rows."""
    return not any(isinstance(s, Repeat) or threads_worth_using(s) > 1 for s in walk(plan.steps))


class Runtime:
    """The entry point of runtime.c."""

    def __init__(self, library: ctypes.CDLL, target: Target) -> None:
        self.run_plan, self.target = library["run_plan"], target
        self.run_plan.argtypes, self.run_plan.restype = [ctypes.c_void_p], ctypes.c_int64
        self.scratch_bytes = ctypes.c_int64.in_dll(library, "scratch_bytes").value


class CpuProgram(Program):
    """Each call has its own slots, which say where its memory is.

    The program never changes, except that `background` may supply loops that were interpreted.
    """

    def __init__(
        self,
        plan: Plan,
        functions: Mapping[Kernel, int],
        runtime: Runtime,
        workspaces: WorkspacePool[tuple[Array, int]],
        allocate: Allocate,
        background: Background | None = None,
    ) -> None:
        encoder = Encoder(plan, functions, runtime.target)
        self._table = array.array("q", encoder.table)
        threads = 1 if _has_only_small_steps(plan) else runtime.target.threads
        # Those that come before the variables', and after.
        count = _FIRST_ARRAY + len(plan.inputs) + len(plan.results)
        self._first_slots = array.array("q", [0] * count)
        self._first_slots[Slot.TABLE] = self._table.buffer_info()[0]
        self._first_slots[Slot.THREADS] = threads
        self._loop_slots = array.array("q", [0] * (len(encoder.slots) - 1 - len(plan.arguments)))
        self._host_calls = {
            position: (call, [encoder.address(v) for v in (*call.reads, *call.writes)], resume)
            for position, (call, resume) in encoder.host_calls.items()
        }
        self._constants = [*encoder.constants, encoder.bytecodes]  # The table has their addresses.
        self._swapper = background and Swapper(
            background, plan.steps, self._table, encoder.positions
        )
        self._run_plan = runtime.run_plan
        self._launches = encoder.launches
        # A workspace is the calling thread's scratch, the arena, and then any lanes.
        self._workspaces = workspaces
        self._demand = Demand(runtime.scratch_bytes + plan.arena.nbytes + encoder.lane_bytes)
        self._results = [allocator(view.shape, view.dtype, allocate) for view in plan.results]

    def anticipate(self, writes_state: bool) -> None:
        """Counts on being run many times."""
        if self._swapper:
            self._swapper.anticipate(writes_state)

    def settle(self) -> None:
        """Waits until the loops are in the form in which they will stay."""
        if self._swapper:
            self._swapper.settle()

    def run(
        self,
        variables: Addresses,
        inputs: Sequence[Storage],
        wait: bool = True,
        run_slots: Callable[[Addresses], None] | None = None,
    ) -> list[Array]:
        if self._swapper and self._swapper.is_worth_a_look:
            self._swapper.swap()
        slots, slot = self._first_slots + variables + self._loop_slots, _FIRST_ARRAY
        # Plain loops, since `map` and comprehensions are slower for so few arrays.
        placed, results = [], []
        for given in inputs:
            placed.append(x := place(given))
            slots[slot], slot = id(x), slot + 1
        for allocate in self._results:
            results.append(x := allocate())
            slots[slot], slot = id(x), slot + 1
        workspace = self._workspaces.take(self._demand)
        try:
            slots[_SCRATCH] = workspace.memory[1]
            if run_slots:
                run_slots(slots)
            elif (position := self._run_plan(slots.buffer_info()[0])) >= 0:
                self._go_on(slots, position)
        finally:
            self._workspaces.give_back(workspace)
        return results

    def _go_on(self, slots: Addresses, position: int, calls: StepTimes | None = None) -> None:
        """From a step at which the C has stopped, to the end."""
        while position >= 0:
            if self._table[position] == Opcode.POLL:
                slots[Slot.POSITION] = position + 1
            else:
                call, places, slots[Slot.POSITION] = self._host_calls[position]
                start = time.perf_counter()
                _run_on_numpy(call, [slots[slot] + offset for slot, offset in places])
                if calls is not None:
                    note_run(calls, call, start)
            position = self._run_plan(slots.buffer_info()[0])

    def run_timed(
        self, variables: Addresses, inputs: Sequence[Storage], steps: StepTimes | None
    ) -> tuple[list[Array], float]:
        self.settle()
        clock, seconds = np.zeros(0 if steps is None else len(self._table), np.int64), 0.0

        def timed(slots: Addresses) -> None:
            nonlocal seconds
            slots[Slot.CLOCK] = 0 if steps is None else clock.ctypes.data
            start = time.perf_counter()
            self._go_on(slots, self._run_plan(slots.buffer_info()[0]), steps)
            seconds = time.perf_counter() - start

        results = self.run(variables, inputs, run_slots=timed)
        if steps is not None:
            steps.update(
                {s: (clock[i] / 1e9, int(clock[i + 1])) for s, i in self._launches.items()}
            )
        return results, seconds


def _run_on_numpy(call: Call, addresses: Sequence[int]) -> None:
    arrays = list(map(_as_array, (*call.reads, *call.writes), addresses))
    inputs, outputs = arrays[: len(call.reads)], arrays[len(call.reads) :]
    results = reference.run(call.op, inputs, call.params, [v.dtype for v in call.writes])
    for output, result in zip(outputs, results):
        output[...] = result


def _as_array(view: View, address: int) -> Array:
    if view.size == 0:
        return np.empty(view.shape, NUMPY[view.dtype])
    before, nbytes = view.reach
    return view.as_array((ctypes.c_char * nbytes).from_address(address - before))
