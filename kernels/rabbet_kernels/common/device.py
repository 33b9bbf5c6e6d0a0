"""What the engine asks of a device that runs plans."""

from __future__ import annotations

import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from rabbet_kernels.common import expressions
from rabbet_kernels.common.expansion import widened
from rabbet_kernels.ir.dtypes import HALVES, Array, Shape, compute_dtype, sum_dtype
from rabbet_kernels.ir.plan import Call, KernelStep, Loop, Plan, Result, Step
from rabbet_kernels.ir.window import tap_count

# Held for any use of a device: its programs share an arena, and write variables in place.
device_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=device_lock.acquire,
        after_in_parent=device_lock.release,
        after_in_child=device_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class DeviceArray(Protocol):
    """A contiguous array in memory that the host cannot address."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def device(self) -> str: ...
    def to_host(self) -> Array: ...
    def copy(self) -> DeviceArray: ...
    def reshape(self, shape: Shape) -> DeviceArray: ...
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


Storage: TypeAlias = Array | DeviceArray
Expansion: TypeAlias = Callable[[Call], list[Step]]
Memory = TypeVar("Memory")


def on_host(storage: Storage) -> Array:
    return storage if isinstance(storage, np.ndarray) else storage.to_host()


def note_run(steps: dict[Step, tuple[float, int]], step: Step, start: float) -> None:
    seconds, runs = steps.get(step, (0, 0))
    steps[step] = seconds + time.perf_counter() - start, runs + 1


@dataclass(eq=False)
class _Block(Generic[Memory]):
    nbytes: int
    memory: Memory | None


class Arena(Generic[Memory]):
    """The temporary memory that a device's programs share, as large as the largest needs.

    It belongs to the claim that it was sized for, and goes with that. No finalizer is involved:
    Python ignores an exception in one, and so would lose a Ctrl-C.
    """

    def __init__(self, allocate: Callable[[int], Memory]) -> None:
        self._allocate = allocate
        self._block: Callable[[], _Block[Memory] | None] = lambda: None

    def reserve(self, claim: Claim) -> Memory:
        """The memory, which the caller holds on to while it runs."""
        block = self._block()
        if block and block.nbytes < claim.nbytes:
            block.memory = None  # Free the old block first.
        if block is None or (memory := block.memory) is None:
            memory = self._allocate(claim.nbytes)
            claim.block = _Block(claim.nbytes, memory)
            self._block = weakref.ref(claim.block)
        return memory


@dataclass(eq=False)
class Claim:
    """What one program needs of the arena."""

    nbytes: int
    block: _Block[Any] | None = None


class Program(ABC):
    """A plan, ready to run."""

    @abstractmethod
    def bind(self, state: Sequence[Storage]) -> None:
        """Set the plan's state, which `Device.place` has made and the caller keeps alive."""

    @abstractmethod
    def run(self, inputs: Sequence[Storage], wait: bool = True) -> Sequence[Storage]:
        """Run the plan and return its results. An error stops it at the step that failed.

        Without `wait`, a device may raise that error later, whenever it is next waited for. Until
        then it writes no state.
        """

    @abstractmethod
    def run_timed(
        self, inputs: Sequence[Storage], steps: dict[Step, tuple[float, int]] | None
    ) -> tuple[Sequence[Storage], float]:
        """The results, and the seconds spent outside Python. Given `steps`, it also notes there
        the seconds that each launch took in all, and how often it ran."""


class Device(ABC):
    # For each primitive that has a kernel: the dtypes that its first input may have, and the
    # function that turns a call into launches.
    kernels: dict[str, tuple[Collection[str], Expansion]]

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The device, its compiler and its cache, in words."""

    @abstractmethod
    def place(self, value: Storage, *, copy: bool = False) -> Storage:
        """`value` in a form that a program can bind."""

    @abstractmethod
    def overwrite(self, target: Storage, value: Storage) -> None:
        """Copy `value` into an array that `place` has made."""

    @abstractmethod
    def expand_loop(self, loop: Loop) -> list[Step]: ...

    @abstractmethod
    def load(self, plan: Plan, *, is_step: bool = True) -> Program:
        """Compile the kernels of `plan`, or raise `DeviceError`. A step will run many times on
        the same state; any other plan is one eager op."""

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
