"""The CPU as a device: which C kernel serves which primitive, and loading a plan's kernels."""

import ctypes
import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from rabbet_kernels import expressions
from rabbet_kernels.cpu import contraction, convolution, indexing, windows
from rabbet_kernels.cpu.cache import KernelCache, Source
from rabbet_kernels.cpu.launch import C_TYPES, Launch
from rabbet_kernels.cpu.loops import expand_loop
from rabbet_kernels.cpu.machine import Toolchain, thread_count
from rabbet_kernels.cpu.program import Arena, CpuProgram, aligned_bytes
from rabbet_kernels.device import Device, Program
from rabbet_kernels.dtypes import HALVES, ITEMSIZE, NAMES, NUMPY, Array, Shape
from rabbet_kernels.memory import View
from rabbet_kernels.plan import Call, Loop, Plan, Step, walk

_RUNTIME = Source('#define _GNU_SOURCE\n#include "runtime.c"', ("-pthread",))
_WORTH_ALIGNING = 1 << 12

Expansion = Callable[[Call], list[Step]]


def _in_float32(call: Call) -> list[Step]:
    """`call` on float32 copies of its half-precision operands."""

    def widen(views: tuple[View, ...]) -> tuple[View, ...]:
        return tuple(View.fresh(v.shape, "float32") if v.dtype in HALVES else v for v in views)

    wide = Call(widen(call.reads), widen(call.writes), call.op, call.params)
    return [
        *(Loop.copy(view, copy) for view, copy in zip(call.reads, wide.reads) if copy is not view),
        wide,
        *(
            Loop.copy(copy, view)
            for view, copy in zip(call.writes, wide.writes)
            if copy is not view
        ),
    ]


class CpuDevice(Device):
    def __init__(self) -> None:
        toolchain = Toolchain()
        self._threads = thread_count()
        self._cache = KernelCache(toolchain)
        self._arena = Arena()
        self._contractor = contraction.Contractor(
            toolchain.vector_bytes, toolchain.vector_registers, self._threads
        )
        # For each primitive, the dtypes that its first input may have, and its launches.
        self.kernels: dict[str, tuple[Collection[str], Expansion]] = {
            "matmul": (contraction.DTYPES, self._contractor.matmul),
            "conv": (windows.DTYPES, self._convolve),
            "conv_input_grad": (windows.DTYPES, self._convolve),
            "conv_kernel_grad": (windows.DTYPES, self._convolve),
            **dict.fromkeys(windows.POOLS, (windows.DTYPES, windows.expand_window)),
            "check_index": (C_TYPES, indexing.check_index),
            "gather": (expressions.DTYPES, indexing.gather),
            "scatter": (C_TYPES, indexing.scatter),
            "cumsum": (C_TYPES, indexing.cumsum),
            "argsort": (C_TYPES, indexing.argsort),
            "random_bits": (C_TYPES, indexing.random_bits),
        }

    def empty(self, shape: Shape, dtype: str) -> Array:
        nbytes = math.prod(shape) * ITEMSIZE[dtype]
        if nbytes < _WORTH_ALIGNING:
            return np.empty(shape, NUMPY[dtype])
        return aligned_bytes(nbytes).view(NUMPY[dtype]).reshape(shape)

    def place(self, array: Array, *, copy: bool = False) -> Array:
        flags = array.flags
        if flags.c_contiguous and flags.aligned and not copy:
            return array
        placed = self.empty(array.shape, NAMES[array.dtype])
        placed[...] = array
        return placed

    def can_fuse(self, op: str, dtypes: Sequence[str]) -> bool:
        return expressions.can_render(op, dtypes)

    def specialize(self, step: Loop | Call) -> list[Step]:
        expanded = expand_loop(step) if isinstance(step, Loop) else self._expand_call(step)
        steps: list[Step] = []
        for part in expanded:
            if isinstance(part, Loop | Call) and part is not step:
                steps += self.specialize(part)
            else:
                steps.append(part)
        return steps

    def _expand_call(self, call: Call) -> list[Step]:
        # Empty operands are rare and cost nothing on NumPy, so no C kernel needs to handle them.
        if call.op not in self.kernels or any(v.size == 0 for v in (*call.reads, *call.writes)):
            return [call]
        dtypes, expand = self.kernels[call.op]
        if call.reads[0].dtype in dtypes:
            return expand(call)
        return _in_float32(call) if call.reads[0].dtype in HALVES else [call]

    def _convolve(self, call: Call) -> list[Step]:
        if windows.is_depthwise(call):
            return windows.expand_window(call)
        return getattr(convolution, call.op)(self._contractor, call)

    def load(self, plan: Plan) -> Program:
        kernels = dict.fromkeys(s.kernel for s in walk(plan.steps) if isinstance(s, Launch))
        libraries = self._cache.load([*(kernel.source for kernel in kernels), _RUNTIME])
        functions = {
            kernel: ctypes.cast(libraries[kernel.source][kernel.name], ctypes.c_void_p).value or 0
            for kernel in kernels
        }
        run_plan = libraries[_RUNTIME]["run_plan"]
        run_plan.argtypes, run_plan.restype = [ctypes.c_int64] * 4, ctypes.c_int64
        return CpuProgram(plan, functions, functools.partial(run_plan, self._threads), self._arena)
