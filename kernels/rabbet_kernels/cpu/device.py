"""The CPU as a device: kernels chosen for a target, and supplied by the C compiler."""

import ctypes
import functools
import platform

import numpy as np

from rabbet_kernels.common.device import Arena, Device, Program, Storage, on_host
from rabbet_kernels.cpu import program
from rabbet_kernels.cpu.cache import KernelCache, Source
from rabbet_kernels.cpu.launch import Launch
from rabbet_kernels.cpu.loops import expand_loop
from rabbet_kernels.cpu.machine import thread_count
from rabbet_kernels.cpu.selection import kernels_for
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.cpu.toolchain import Toolchain
from rabbet_kernels.ir.plan import Loop, Plan, Step, walk

_RUNTIME = Source('#define _GNU_SOURCE\n#include "runtime.c"', ("-pthread",))


class CpuDevice(Device):
    def __init__(self, sharers: int = 1, target: Target | None = None) -> None:
        """Given a target, it needs no compiler until a plan is loaded."""
        self.target = target or self._toolchain.target(thread_count(sharers))
        self.kernels = kernels_for(self.target)
        self._arena = Arena(program.allocate)

    @functools.cached_property
    def _toolchain(self) -> Toolchain:
        return Toolchain()

    @functools.cached_property
    def _cache(self) -> KernelCache:
        return KernelCache(self._toolchain)

    def describe(self) -> dict[str, str]:
        threads, width = self.target.threads, 8 * self.target.vector_bytes
        return {
            "device": f"{platform.machine()} CPU, {threads} threads, {width}-bit vectors",
            "compiler": self._toolchain.run(["--version"], source="").splitlines()[0],
            "cache": str(self._cache.folder or "none"),
        }

    def place(self, value: Storage, *, copy: bool = False) -> Storage:
        return program.place(value, copy)

    def overwrite(self, target: Storage, value: Storage) -> None:
        assert isinstance(target, np.ndarray)
        target[...] = on_host(value)

    def expand_loop(self, loop: Loop) -> list[Step]:
        return expand_loop(self.target, loop)

    def load(self, plan: Plan, *, is_step: bool = True) -> Program:
        kernels = dict.fromkeys(s.kernel for s in walk(plan.steps) if isinstance(s, Launch))
        libraries = self._cache.load([*(kernel.source for kernel in kernels), _RUNTIME])
        functions = {
            kernel: ctypes.cast(libraries[kernel.source][kernel.name], ctypes.c_void_p).value or 0
            for kernel in kernels
        }
        run_plan = libraries[_RUNTIME]["run_plan"]
        run_plan.argtypes, run_plan.restype = [ctypes.c_int64] * 5, ctypes.c_int64
        run = functools.partial(run_plan, self.target.threads)
        return program.CpuProgram(plan, functions, run, self._arena)
