"""The CPU as a device: which C kernel serves which primitive, and loading a plan's kernels."""

import ctypes
import functools
import platform

import numpy as np

from rabbet_kernels.common import expressions
from rabbet_kernels.common.device import Arena, Device, Program, Storage, on_host
from rabbet_kernels.cpu import (
    contraction,
    convolution,
    depthwise,
    indexing,
    pooling,
    program,
    winograd,
)
from rabbet_kernels.cpu.cache import KernelCache, Source
from rabbet_kernels.cpu.launch import C_TYPES, Launch
from rabbet_kernels.cpu.loops import expand_loop
from rabbet_kernels.cpu.machine import Toolchain, thread_count
from rabbet_kernels.ir.plan import Call, Loop, Plan, Step, walk

_FLOATS = ("float32", "float64")
_RUNTIME = Source('#define _GNU_SOURCE\n#include "runtime.c"', ("-pthread",))


class CpuDevice(Device):
    def __init__(self, sharers: int = 1) -> None:
        toolchain = self._toolchain = Toolchain()
        self._threads = thread_count(sharers)
        self._cache = KernelCache(toolchain)
        self._arena = Arena(program.allocate)
        self._contractor = contraction.Contractor(
            toolchain.vector_bytes, toolchain.vector_registers, self._threads
        )
        self.kernels = {
            "matmul": (contraction.DTYPES, self._contractor.matmul),
            "conv": (_FLOATS, self._convolve),
            "conv_input_grad": (_FLOATS, self._convolve),
            "conv_kernel_grad": (_FLOATS, self._convolve),
            **dict.fromkeys(pooling.POOLS, (_FLOATS, pooling.pool)),
            "check_index": (C_TYPES, indexing.check_index),
            "gather": (expressions.DTYPES, indexing.gather),
            "scatter": (C_TYPES, indexing.scatter),
            "cumsum": (C_TYPES, indexing.cumsum),
            "argsort": (C_TYPES, indexing.argsort),
            "random_bits": (C_TYPES, indexing.random_bits),
        }

    def describe(self) -> dict[str, str]:
        width = 8 * self._toolchain.vector_bytes
        return {
            "device": f"{platform.machine()} CPU, {self._threads} threads, {width}-bit vectors",
            "compiler": self._toolchain.run(["--version"], source="").splitlines()[0],
            "cache": str(self._cache.folder or "none"),
        }

    def place(self, value: Storage, *, copy: bool = False) -> Storage:
        return program.place(value, copy)

    def overwrite(self, target: Storage, value: Storage) -> None:
        assert isinstance(target, np.ndarray)
        target[...] = on_host(value)

    def expand_loop(self, loop: Loop) -> list[Step]:
        return expand_loop(loop)

    def _convolve(self, call: Call) -> list[Step]:
        method = next((m for m in (depthwise, winograd) if m.suits(call)), convolution)
        return getattr(method, call.op)(self._contractor, call)

    def load(self, plan: Plan, *, is_step: bool = True) -> Program:
        kernels = dict.fromkeys(s.kernel for s in walk(plan.steps) if isinstance(s, Launch))
        libraries = self._cache.load([*(kernel.source for kernel in kernels), _RUNTIME])
        functions = {
            kernel: ctypes.cast(libraries[kernel.source][kernel.name], ctypes.c_void_p).value or 0
            for kernel in kernels
        }
        run_plan = libraries[_RUNTIME]["run_plan"]
        run_plan.argtypes, run_plan.restype = [ctypes.c_int64] * 5, ctypes.c_int64
        run = functools.partial(run_plan, self._threads)
        return program.CpuProgram(plan, functions, run, self._arena)
