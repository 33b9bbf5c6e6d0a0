"""A plan: the steps of a compiled function, in terms that hold on any device."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rabbet_kernels.ir.dtypes import ITEMSIZE, Shape
from rabbet_kernels.ir.memory import Buffer, Cursor, View


@dataclass(eq=False)
class Work:
    """A loop or a call, as a profile reports it. A device may make several steps of it."""

    layer: str
    kernel: str
    flops: int
    nbytes: int


@dataclass(eq=False)
class Step:
    """What the memory planner knows of any step."""

    reads: tuple[View, ...]
    writes: tuple[View, ...]
    work: Work | None = field(default=None, kw_only=True)

    @property
    def blocks(self) -> Sequence[list[Step]]:
        """The step lists nested in this one."""
        return ()

    @property
    def may_fail(self) -> bool:
        return any(step.may_fail for block in self.blocks for step in block)

    @property
    def may_write_state(self) -> bool:
        """False if the step would run even though an earlier one has failed."""
        return all(step.may_write_state for block in self.blocks for step in block)

    @property
    def is_pointwise(self) -> bool:
        """Whether each element is written after the elements at its own position are read."""
        return False


class Instruction(NamedTuple):
    """One element-wise primitive. Registers number a loop's reads, then its instructions."""

    op: str
    dtype: str
    registers: tuple[int, ...]


class Result(NamedTuple):
    """The register that a loop writes, and the op that combines values written to one place."""

    register: int
    reducer: str | None = None


@dataclass(eq=False)
class Loop(Step):
    """Fused element-wise work and reductions. Every view has the loop's `shape`.

    The view of a reduction has stride 0 on the reduced axes, which all reductions share.
    """

    shape: Shape
    body: tuple[Instruction, ...]
    results: tuple[Result, ...]

    @staticmethod
    def copy(source: View, target: View) -> Loop:
        """Copy `source` to `target`, converting the dtype if they differ."""
        body = () if source.dtype == target.dtype else (Instruction("cast", target.dtype, (0,)),)
        return Loop((source,), (target,), target.shape, body, (Result(len(body)),))

    @staticmethod
    def fill(target: View, value: float) -> Loop:
        return Loop.copy(View.filled(value, target.shape, target.dtype), target)


@dataclass(eq=False)
class Call(Step):
    """One primitive, with contiguous outputs. If a device leaves it in a plan, NumPy runs it."""

    op: str
    params: Mapping[str, Any]
    # The positions of the reads that no turn of the enclosing loop changes. It is only a hint.
    invariant: Collection[int] = ()

    @property
    def may_fail(self) -> bool:
        return True


@dataclass(eq=False, kw_only=True)
class KernelStep(Step):
    """One launch of a device's kernel."""

    pointwise: bool = False
    is_copy: bool = False
    # For a kernel that can fail: the call whose reference kernel raises the error.
    checks: Call | None = None

    @property
    def may_fail(self) -> bool:
        return self.checks is not None

    @property
    def is_pointwise(self) -> bool:
        return self.pointwise


@dataclass(eq=False)
class Branch(Step):
    """Runs the one of `cases` that `reads[0]`, an int32 scalar, selects. The index is clamped."""

    cases: tuple[list[Step], ...]

    @property
    def blocks(self) -> Sequence[list[Step]]:
        return self.cases


@dataclass(eq=False)
class Repeat(Step):
    """Runs `body` `turns` times or, given an int32 scalar, for as long as that is positive."""

    body: list[Step]
    turns: int | View
    cursors: tuple[Cursor, ...]

    @property
    def blocks(self) -> Sequence[list[Step]]:
        return (self.body,)

    @property
    def may_fail(self) -> bool:
        return not isinstance(self.turns, int) or super().may_fail  # Ctrl-C can stop it.


@dataclass(frozen=True)
class Plan:
    """Each buffer of `steps` resolves to one of these, to a constant or to a cursor."""

    steps: list[Step]
    state: Sequence[View]
    inputs: Sequence[View]
    results: Sequence[View]
    arena: Buffer

    @property
    def arguments(self) -> list[Buffer]:
        return [view.buffer for view in (*self.state, *self.inputs, *self.results)]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each of `steps`, followed by those nested in it."""
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block)


def describe(step: Loop | Call, layer: str) -> Work:
    views = (*step.reads, *step.writes)
    counts = [math.prod(n for n, stride in zip(v.shape, v.strides) if stride) for v in views]
    nbytes = sum(count * ITEMSIZE[view.dtype] for count, view in zip(counts, views))
    if isinstance(step, Loop):
        sums = sum(result.reducer is not None for result in step.results)
        kernel = "reduction" if sums else "element-wise" if step.body else "copy"
        return Work(layer, kernel, math.prod(step.shape) * (len(step.body) + sums), nbytes)
    flops = 0
    if step.op in ("gather", "scatter"):  # They touch only the rows that they move.
        moved = step.writes[0] if step.op == "gather" else step.reads[2]
        nbytes = 2 * moved.size * ITEMSIZE[moved.dtype]
    elif step.op == "matmul":
        flops = 2 * step.writes[0].size * step.reads[0].shape[-1]
    elif step.op.startswith("conv"):
        (first, second), result = step.reads[:2], step.writes[0]
        roles = {"conv": (result, second), "conv_input_grad": (first, second)}
        outputs, kernel_view = roles.get(step.op, (second, result))
        flops = 2 * outputs.size * math.prod(kernel_view.shape[:-1])
    return Work(layer, step.op, flops, nbytes)
