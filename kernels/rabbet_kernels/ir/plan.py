"""A plan: the steps of a compiled function, in terms that hold on any device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rabbet_kernels.ir.dtypes import Shape
from rabbet_kernels.ir.memory import Buffer, Cursor, View
from rabbet_kernels.ir.names import Names


@dataclass(eq=False)
class Work:
    """A loop or a call, as a profile reports it. A device may make several steps of it."""

    layer: str
    kernel: str
    flops: int
    nbytes: int


class Trial(NamedTuple):
    """What must be tried on a device before a step runs there: see `rabbet/runtime/proving.py`."""

    fast_path: str
    case: Hashable = None  # Each is tried once, so it holds only what selects other code.
    builds_on: Trial | None = None  # Another that the step needs, and that this one may use.


@dataclass(eq=False)
class Step:
    """What the memory planner knows of any step."""

    reads: tuple[View, ...]
    writes: tuple[View, ...]
    work: Work | None = field(default=None, kw_only=True)
    trial: Trial | None = field(default=None, kw_only=True)
    # If it is a bundle: the independent steps that it runs at once.
    members: tuple[Step, ...] = field(default=(), kw_only=True)

    @property
    def blocks(self) -> Sequence[list[Step]]:
        """The step lists nested in this one."""
        return ()

    def with_blocks(self, blocks: Sequence[list[Step]]) -> Step:
        """The same step around other `blocks`."""
        return self

    def moved(self, move: Callable[[View], View]) -> Step | None:
        """A copy that does the same in other buffers, unless it has to be selected afresh."""
        return None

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

    @property
    def label(self) -> str:
        """What a printed plan calls the step."""
        return type(self).__name__.lower()

    @property
    def fingerprint(self) -> Hashable:
        """Equal for two steps only if they do the same to their views."""
        return self

    def lines(self, names: Names) -> Iterator[str]:
        if self.members:
            yield from _block_lines(self.label, self.members, names)
            return
        reads, writes = (", ".join(map(names.view, views)) for views in (self.reads, self.writes))
        comment = f"  # {self.work.layer!r}" if self.work and self.work.layer else ""
        yield f"{writes} = {self.label}({reads}){comment}"
        yield from (f"    {line}" for line in self._details(names))

    def _details(self, names: Names) -> Iterable[str]:
        return ()


def _block_lines(title: str, steps: Sequence[Step], names: Names) -> Iterator[str]:
    yield f"{title}:"
    yield from (f"    {line}" for step in steps for line in step.lines(names))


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
    Halves are computed as float32, so a view of float32 can hold them too.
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

    def _details(self, names: Names) -> Iterator[str]:
        for number, (op, _, registers) in enumerate(self.body, len(self.reads)):
            yield f"r{number} = {op}({', '.join(f'r{i}' for i in registers)})"
        stored = (f"r{i} reduced by {op}" if op else f"r{i}" for i, op in self.results)
        yield f"store {', '.join(stored)}"


@dataclass(eq=False)
class Epilogue(Loop):
    """A loop with no reduction, which reads all that the call just before it has written.

    A device may have that call's kernel run it, block by block. Otherwise it runs as any loop.
    """

    product: View  # That one of its reads.
    is_only_reader: bool

    @staticmethod
    def of(loop: Loop, product: View, is_only_reader: bool) -> Epilogue:
        parts = loop.reads, loop.writes, loop.shape, loop.body, loop.results
        return Epilogue(*parts, product, is_only_reader, work=loop.work)


@dataclass(eq=False)
class Call(Step):
    """One primitive, with contiguous outputs. If a device leaves it in a plan, NumPy runs it."""

    op: str
    params: Mapping[str, Any]
    # The positions of the reads that no iteration of the enclosing loop changes, so that a device
    # may choose a kernel that wants them prepared. What is hoisted follows from dataflow alone.
    invariant: Collection[int] = ()

    @property
    def may_fail(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return self.op


class Yield(Step):
    """Ends a block by moving `reads`, all at once, to the targets in `writes`.

    No device sees one: the compiler places each source in its target, or else copies it there.
    """

    @staticmethod
    def of(moves: Sequence[tuple[View, View]]) -> list[Step]:
        """One for these pairs of a source and a target, or none for none."""
        return [Yield(*zip(*moves))] if moves else []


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

    def with_blocks(self, blocks: Sequence[list[Step]]) -> Step:
        return dataclasses.replace(self, cases=tuple(blocks))

    def _details(self, names: Names) -> Iterator[str]:
        for i, case in enumerate(self.cases):
            yield from _block_lines(f"case {i}", case, names)


@dataclass(eq=False)
class Repeat(Step):
    """Runs `body` `iterations` times or, given an int32 scalar, for as long as that is positive."""

    body: list[Step]
    iterations: int | View
    cursors: tuple[Cursor, ...]

    @property
    def blocks(self) -> Sequence[list[Step]]:
        return (self.body,)

    def with_blocks(self, blocks: Sequence[list[Step]]) -> Step:
        return dataclasses.replace(self, body=blocks[0])

    def _details(self, names: Names) -> Iterator[str]:
        for cursor in self.cursors:
            yield f"{names.buffer(cursor)} moves along {names.view(cursor.sequence)}"
        count = self.iterations
        title = f"{count} times" if isinstance(count, int) else f"while {names.view(count)}"
        yield from _block_lines(title, self.body, names)

    @property
    def may_fail(self) -> bool:
        return not isinstance(self.iterations, int) or super().may_fail  # Ctrl-C can stop it.


@dataclass(frozen=True)
class Plan:
    """Once it is laid out, each buffer resolves to one of these, a constant or a cursor."""

    steps: list[Step]
    state: Sequence[View]
    inputs: Sequence[View]
    results: Sequence[View]
    arena: Buffer
    # Plans that read only this one's variables. Their results, in order, are the end of `state`.
    preparations: Sequence[Plan] = ()

    def with_steps(self, steps: list[Step]) -> Plan:
        return Plan(steps, self.state, self.inputs, self.results, self.arena, self.preparations)

    def all_steps(self) -> Iterator[Step]:
        return walk([step for plan in (*self.preparations, self) for step in plan.steps])

    @property
    def arguments(self) -> list[Buffer]:
        return [view.buffer for view in (*self.state, *self.inputs, *self.results)]

    @property
    def writes_state(self) -> bool:
        state = {view.buffer for view in self.state}
        return any(view.locate()[0] in state for step in self.steps for view in step.writes)

    def fingerprint(self) -> Hashable:
        """Equal for two plans of launches that do the same to their arguments."""
        numbers = {buffer: i for i, buffer in enumerate(self.arguments)}

        def of_view(view: View) -> Hashable:
            if (constant := view.buffer.constant) is not None:
                return constant.tobytes(), view[1:]
            return numbers.setdefault(view.buffer, len(numbers)), view.buffer.nbytes, view[1:]

        steps = [(s.fingerprint, *map(of_view, (*s.reads, *s.writes))) for s in self.steps]
        return len(self.state), len(self.results), *steps

    def names(self) -> Names:
        kinds = {"state": self.state, "input": self.inputs, "result": self.results}
        given = {v.buffer: f"{k}{i}" for k, views in kinds.items() for i, v in enumerate(views)}
        return Names({**given, self.arena: "arena"})

    def lines(self, names: Names) -> Iterator[str]:
        given = ", ".join(map(names.view, (*self.state, *self.inputs)))
        yield from _block_lines(f"plan({given})", self.steps, names)
        yield f"    return {', '.join(map(names.view, self.results))}".rstrip()
        yield from names.placements()
        if self.arena.nbytes:
            yield f"arena has {self.arena.nbytes} bytes"

    def __str__(self) -> str:
        names = self.names()
        return "\n".join(line for plan in (*self.preparations, self) for line in plan.lines(names))


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each of `steps`, followed by those nested in it."""
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block)
