"""The CPU as a device: kernels chosen for a target, and run in this process."""

import functools
import platform

import numpy as np

from rabbet_kernels.common.device import Device, Use
from rabbet_kernels.common.program import Program, Storage, on_host
from rabbet_kernels.common.workspaces import WorkspacePool
from rabbet_kernels.cpu import arrays, attention, interpreter, narrow, program
from rabbet_kernels.cpu.background import Background
from rabbet_kernels.cpu.chains import chain_launches
from rabbet_kernels.cpu.epilogues import with_epilogue
from rabbet_kernels.cpu.lanes import shares_slices
from rabbet_kernels.cpu.launch import Launch
from rabbet_kernels.cpu.loops import expand_loop
from rabbet_kernels.cpu.machine import thread_count
from rabbet_kernels.cpu.recycling import Recycler
from rabbet_kernels.cpu.selection import EPILOGUE_OPS, kernels_for
from rabbet_kernels.cpu.slabs import Slabs
from rabbet_kernels.cpu.supply import Supply
from rabbet_kernels.cpu.swapping import wanted_form
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.cpu.transposition import transposing_copy
from rabbet_kernels.ir.attention import Problem
from rabbet_kernels.ir.narrow import NarrowProblem
from rabbet_kernels.ir.plan import Epilogue, Loop, Plan, Step
from rabbet_kernels.ir.slices import Slices


class CpuDevice(Device):
    prepares_weights = reads_narrow_keys = True
    epilogue_ops = EPILOGUE_OPS

    def __init__(self, sharers: int = 1, target: Target | None = None) -> None:
        """Given a target, it needs no library or compiler until a plan is loaded."""
        self.target = target or self.supply.target(thread_count(sharers))
        self.kernels, self.quick_halves = kernels_for(self.target), self.target.quick_halves
        self.workspaces = WorkspacePool(arrays.allocate)
        self._slabs, self._recycler = Slabs(), Recycler()

    @functools.cached_property
    def supply(self) -> Supply:
        return Supply()

    @functools.cached_property
    def _background(self) -> Background:
        return Background(self.supply.toolchain, self.supply.cache, self.supply.runtime)

    def describe(self) -> dict[str, str]:
        threads, width = self.target.threads, 8 * self.target.vector_bytes
        return {
            "device": f"{platform.machine()} CPU, {threads} threads, {width}-bit vectors",
            **self.supply.describe(),
        }

    def place(self, value: Storage, *, copy: bool = False) -> Storage:
        return arrays.place_variable(value, copy)

    def address_of(self, placed: Storage) -> int:
        assert isinstance(placed, np.ndarray)
        return placed.ctypes.data

    def overwrite(self, target: Storage, value: Storage) -> None:
        assert isinstance(target, np.ndarray)
        target[...] = on_host(value)

    def fuses_attention(self, problem: Problem) -> bool:
        return attention.fuses(problem)

    def multiplies_narrow(self, problem: NarrowProblem) -> bool:
        return narrow.suits(self.target, problem)

    def expand_loop(self, loop: Loop) -> list[Step]:
        return transposing_copy(self.target, loop) or expand_loop(self.target, loop)

    def inside(self, step: Step) -> Device:
        if isinstance(step, Slices) and not shares_slices(self.target, step):
            return CpuDevice(target=self.target._replace(threads=1))
        return self

    def with_epilogue(self, launch: Step, epilogue: Epilogue) -> Step | None:
        return with_epilogue(self.target, launch, epilogue) if isinstance(launch, Launch) else None

    def join_launches(self, steps: list[Step]) -> list[Step]:
        return chain_launches(self.target, steps)

    def _allocator(self, use: Use) -> arrays.Allocate:
        if use is Use.STEP:
            return arrays.allocate
        return self._slabs.allocate if use is Use.PREPARATION else self._recycler.allocate

    def load(
        self, plan: Plan, use: Use = Use.STEP, allocate: arrays.Allocate | None = None
    ) -> Program:
        allocate = allocate or self._allocator(use)
        launches = [step for step in plan.all_steps() if isinstance(step, Launch)]
        called = {kernel: kernel for launch in launches for kernel in launch.kernels}
        # With no prebuilt library, the compiler is waited for anyway, and loops take it less time.
        form, background = "interpreted" if use is Use.OP else wanted_form(), None
        if form == "interpreted" or self.supply.prebuilt:
            called |= interpreter.stand_ins(self.target, launches)
            background = None if form == "interpreted" else self._background
        if background and use is not Use.PREPARATION:
            background.note_new_plan()
        addresses = self.supply.functions(dict.fromkeys(called.values()))
        functions = {kernel: addresses[stand_in] for kernel, stand_in in called.items()}
        runtime = program.Runtime(self.supply.runtime, self.target)
        loaded = program.CpuProgram(plan, functions, runtime, self.workspaces, allocate, background)
        if form == "compiled":
            loaded.settle()
        elif background and use is not Use.PREPARATION:
            loaded.anticipate(plan.writes_state)
        return loaded
