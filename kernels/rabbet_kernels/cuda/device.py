"""A GPU as a device: which kernel serves which primitive, and loading a plan's kernels."""

import copy
import dataclasses
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from rabbet_kernels.common.device import Device, Use
from rabbet_kernels.common.program import NO_VARIABLES, Storage, on_host
from rabbet_kernels.common.workspaces import WorkspacePool
from rabbet_kernels.cuda import (
    attention,
    bundles,
    draws,
    epilogues,
    indexing,
    narrow,
    nccl,
    products,
    windows,
)
from rabbet_kernels.cuda.array import CudaArray, Gpu
from rabbet_kernels.cuda.blas import Blas
from rabbet_kernels.cuda.card import Card
from rabbet_kernels.cuda.launch import Launch
from rabbet_kernels.cuda.loops import expand_loop
from rabbet_kernels.cuda.program import CapturedProgram, CudaProgram
from rabbet_kernels.cuda.rows import expand_rows
from rabbet_kernels.errors import DeviceError
from rabbet_kernels.ir.attention import Problem
from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.narrow import NarrowProblem
from rabbet_kernels.ir.plan import Epilogue, Loop, Plan, Step, Trial, walk
from rabbet_kernels.ir.rows import Rows
from rabbet_kernels.ranks import ProcessGroup


def _switch(name: str, default: bool) -> bool:
    setting = os.environ.get(name, "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {setting!r}.")
    return setting == "1" if setting else default


class CudaDevice(Device):
    waits_at_branches = True
    saves_passes = True

    def __init__(self, ordinal: int) -> None:
        self._use_graphs = _switch("RABBET_CUDA_GRAPHS", True)
        use_tf32 = _switch("RABBET_TF32", False)
        try:
            self._gpu = Gpu(ordinal, use_tf32)
            self.workspaces = WorkspacePool(self._gpu.driver.allocate)
            with self._gpu.in_use() as driver:
                driver.handle(Blas)  # If the library is missing, that should show now.
            self.kernels, self.passed = {}, set[Trial]()
            self._choose_kernels(driver.card)
            self.spare_bytes = driver.card.memory_bytes // 2
            self._try_a_kernel()
        except DeviceError:
            raise
        except Exception as error:  # CuPy has many ways to say that a library is missing.
            reason = str(error).strip().partition("\n")[0]
            raise DeviceError(
                f"gpu:{ordinal} did not start ({type(error).__name__}: {reason})."
            ) from error

    def _choose_kernels(self, card: Card) -> None:
        kernels = {op: kernel for op, kernel in self.kernels.items() if op in nccl.OPS}
        for family in (attention, narrow, products, windows, indexing):
            kernels |= family.kernels(self._gpu, card)
        self.card, self.kernels = card, kernels
        self.epilogue_ops = ("matmul",) if card.allows(epilogues.FAST_PATH) else ()

    def rule_out(self, *fast_paths: str) -> None:
        ruled_out = self.card.ruled_out.union(fast_paths)
        self._choose_kernels(dataclasses.replace(self.card, ruled_out=ruled_out))

    def without(self, fast_paths: Iterable[str]) -> "CudaDevice":
        """The same GPU, for which plans are made with the plain paths in place of these."""
        plainer = copy.copy(self)
        plainer.rule_out(*fast_paths)
        return plainer

    def _try_a_kernel(self) -> None:
        """CuPy imports even where it cannot compile, which must show before a model needs it."""
        source, target = View.fresh((3,), "int32"), View.fresh((3,), "float32")
        plan = Plan(self.specialize(Loop.copy(source, target)), [], [source], [target], Buffer(0))
        (result,) = self.load(plan, Use.OP).run(NO_VARIABLES, [np.arange(3, dtype=np.int32)])
        if on_host(result).tolist() != [0, 1, 2]:
            raise DeviceError("A kernel on the GPU gave a wrong result.")

    def describe(self) -> dict[str, str]:
        with self._gpu.in_use() as driver:
            return driver.describe()

    def place(self, value: Storage, *, copy: bool = False) -> CudaArray:
        return self._gpu.place(value, copy)

    def adopt(self, foreign: Any) -> CudaArray:
        """A copy of an array that another library offers through DLPack."""
        return self._gpu.adopt(foreign)

    def address_of(self, placed: Storage) -> int:
        return self.place(placed).memory.address

    def overwrite(self, target: Storage, value: Storage) -> None:
        with self._gpu.in_use():
            self._gpu.write(self.place(target).memory.address, value)

    @property
    def bus_id(self) -> str:
        return str(self._gpu.driver.bus_id)

    def join(self, group: ProcessGroup) -> None:
        """From now on, collectives go through NCCL instead of the host."""
        with self._gpu.in_use() as driver:
            driver.join(group)
        self.kernels.update(dict.fromkeys(nccl.OPS, (nccl.DTYPES, nccl.expand)))

    def wait(self) -> None:
        """Raise the error, if any, of a program that was run without `wait`."""
        with self._gpu.in_use():
            self._gpu.status.wait()

    def fuses_attention(self, problem: Problem) -> bool:
        return attention.fuses(self.card, problem)

    def multiplies_narrow(self, problem: NarrowProblem) -> bool:
        return narrow.suits(self.card, problem)

    def expand_loop(self, loop: Loop) -> list[Step]:
        return expand_loop(loop, self.card)

    def with_epilogue(self, launch: Step, epilogue: Epilogue) -> Step | None:
        return epilogues.with_epilogue(self._gpu, launch, epilogue)

    def join_launches(self, steps: list[Step]) -> list[Step]:
        return draws.inline_draws(steps) if self.card.allows(draws.FAST_PATH) else steps

    def in_background(self, step: Step) -> tuple[Step, Step] | None:
        return nccl.in_background(step) if isinstance(step, nccl.Transfer) else None

    def bundle_key(self, step: Step) -> Hashable | None:
        return bundles.key_of(step, self.card)

    def bundle(self, launches: Sequence[Step]) -> list[Step]:
        return bundles.bundle(cast(Sequence[Launch], launches))

    def expand_rows(self, rows: Rows) -> list[Step] | None:
        return expand_rows(rows, self.card)

    def load(self, plan: Plan, use: Use = Use.STEP) -> CudaProgram:
        with self._gpu.in_use() as driver:
            driver.compile([step.kernel for step in walk(plan.steps) if isinstance(step, Launch)])
            if use is Use.STEP and self._use_graphs:
                return CapturedProgram(plan, self._gpu, self.workspaces)
            return CudaProgram(plan, self._gpu, self.workspaces)
