"""What the engine asks of a device that runs plans."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

from rabbet_kernels.common import expressions
from rabbet_kernels.common.expansion import widened
from rabbet_kernels.common.program import Program, Storage
from rabbet_kernels.common.workspaces import WorkspacePool
from rabbet_kernels.ir.attention import Problem
from rabbet_kernels.ir.dtypes import HALVES, Shape, compute_dtype, sum_dtype
from rabbet_kernels.ir.narrow import NarrowProblem
from rabbet_kernels.ir.plan import Call, Epilogue, KernelStep, Loop, Plan, Result, Step
from rabbet_kernels.ir.rows import Rows
from rabbet_kernels.ir.window import tap_count

Expansion: TypeAlias = Callable[[Call], list[Step]]
# For each primitive that has a kernel: the dtypes that its first input may have, and the function
# that turns a call into launches.
Kernels: TypeAlias = dict[str, tuple[Collection[str], Expansion]]


class Use(enum.Enum):
    """What a plan is loaded for."""

    STEP = enum.auto()  # It runs many times on the same state.
    PART = enum.auto()  # It runs many times between eager ops, on operands that are always new.
    OP = enum.auto()  # It is one eager op, or as brief.
    PREPARATION = enum.auto()  # Its results are kept, and read as weights are.


class Device(ABC):
    kernels: Kernels
    # Whether work on weights alone should leave the plan. Its results move each time it is done.
    prepares_weights = False
    waits_at_branches = False  # Whether the host has to wait for the device to choose a side.
    # Whether launches and passes over memory are so dear that arithmetic should be spent on them.
    saves_passes = False
    reads_narrow_keys = False  # Whether attention takes 16-bit keys and values with wider queries.
    quick_halves: Collection[str] = ()  # Those that it multiplies faster than prepared floats.
    spare_bytes = 0  # What a step may keep alive before it spends time to save memory.
    workspaces: WorkspacePool[Any]
    epilogue_ops: Collection[str] = ()  # The primitives whose kernels may take an `Epilogue`.

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The device, its compiler and its cache, in words."""

    @abstractmethod
    def place(self, value: Storage, *, copy: bool = False) -> Storage:
        """`value` in a form that a program can bind."""

    @abstractmethod
    def address_of(self, placed: Storage) -> int:
        """Where an array lies that `place` has made."""

    @abstractmethod
    def overwrite(self, target: Storage, value: Storage) -> None:
        """Copy `value` into an array that `place` has made."""

    @abstractmethod
    def expand_loop(self, loop: Loop) -> list[Step]: ...

    @abstractmethod
    def load(self, plan: Plan, use: Use = Use.STEP) -> Program:
        """Compile the kernels of `plan`, or raise `DeviceError`."""

    def can_fuse(self, op: str, dtypes: Sequence[str]) -> bool:
        """Whether a `Loop` may hold `op`, given the dtypes of its inputs and its output."""
        return expressions.can_render(op, dtypes)

    def has_kernel(self, op: str, dtype: str, shapes: Sequence[Shape]) -> bool:
        """Whether a kernel takes `op`, given its first input's dtype and all its inputs' shapes."""
        # Empty operands are rare and cost nothing on NumPy, so no kernel needs to handle them.
        if op not in self.kernels or any(0 in shape for shape in shapes):
            return False
        dtypes, _ = self.kernels[op]
        return dtype in dtypes or (dtype in HALVES and "float32" in dtypes)

    def fuses_attention(self, problem: Problem) -> bool:
        """Whether its kernels for attention take this one, and do better than plain products."""
        return False

    def multiplies_narrow(self, problem: NarrowProblem) -> bool:
        """Whether it has a kernel that reads these weights as stored, whatever their strides."""
        return False

    def inside(self, step: Step) -> Device:
        """The device that chooses the kernels for the blocks of `step`."""
        return self

    def with_epilogue(self, launch: Step, epilogue: Epilogue) -> Step | None:
        """One launch for both, or None if the kernel cannot take the loop."""
        return None

    def join_launches(self, steps: list[Step]) -> list[Step]:
        """A block's launches, of which some may compute what they read in its writer's place."""
        return steps

    def in_background(self, step: Step) -> tuple[Step, Step] | None:
        """A step that starts this one and a step that waits for it, if others can run between."""
        return None

    def bundle_key(self, step: Step) -> Hashable | None:
        """Equal for launches that `bundle` can join. None is for a step that runs alone."""
        return None

    def bundle(self, launches: Sequence[Step]) -> list[Step]:
        """Fewer launches that do the work of these, of which none depends on another."""
        return list(launches)

    def expand_rows(self, rows: Rows) -> list[Step] | None:
        """Steps that read each row once, or None if the loops that it stands for should run."""
        return None

    def specialize(self, step: Loop | Call) -> list[Step]:
        """The launches that carry out `step`. They may use fresh buffers of their own."""
        if isinstance(step, Loop):
            parts = self.expand_loop(expressions.with_renderable_dtypes(step))
            if step.results == (Result(0),) and len(step.reads) == 1:
                for part in parts:
                    if isinstance(part, KernelStep):
                        part.is_copy = True
        else:
            parts = self._expand_call(step)
        steps: list[Step] = []
        for part in parts:
            part.work = step.work
            if isinstance(part, Loop | Call) and part is not step:
                steps += self.specialize(part)
            else:
                steps.append(part)
        return steps

    def _expand_call(self, call: Call) -> list[Step]:
        if all(view.size == 0 for view in call.writes):
            return []
        if call.op == "matmul" and not call.reads[0].size:
            return [Loop.fill(call.writes[0], 0)]
        if not self.has_kernel(call.op, call.reads[0].dtype, [view.shape for view in call.reads]):
            return [call]
        (dtypes, expand), dtype = self.kernels[call.op], call.reads[0].dtype
        if call.op in ("average_pool", "average_pool_grad"):  # Their kernels add tap after tap.
            total = sum_dtype(dtype, tap_count(call.params["window"]))
            if total != compute_dtype(dtype):
                return widened(call, total)
        return expand(call) if dtype in dtypes else widened(call, "float32")
