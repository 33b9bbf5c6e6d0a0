"""Gathers element-wise ops and reductions into loops, in one pass over a graph.

A group of ops stays *open*, with no place in the order yet, until something outside it needs one
of its results. Open groups read only what is already scheduled, so merging two can never make a
cycle. Groups that nothing waits for, such as an optimizer's updates, end up last.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rabbet.compiler import layout
from rabbet_kernels.ir.dtypes import ITEMSIZE, Shape
from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.plan import Call, Instruction, Loop, Result, Step, describe

_MAX_GROUP_OPS = 96  # Bounds a kernel's compile time and its need for registers.
_MAX_RECOMPUTED_OPS = 4
_CHEAP_OPS = frozenset(
    {"add", "subtract", "multiply", "negative", "cast", "where", "rectify"}
    | {"equal", "not_equal", "less", "less_equal", "bitwise_and", "bitwise_or"}
)


@dataclass(eq=False)
class _Group:
    shape: Shape
    reduced_axes: Shape | None = None
    ops: int = 0
    layer: str = ""
    stores: list[tuple[Operand, View, str | None]] = field(default_factory=list)
    merged_into: _Group | None = None

    def find(self) -> _Group:
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group

    def can_absorb(self, other: _Group) -> bool:
        axes = {self.reduced_axes, other.reduced_axes} - {None}
        return len(axes) < 2 and self.ops + other.ops < _MAX_GROUP_OPS


@dataclass(eq=False, slots=True)
class Term:
    """An element-wise result. It lives in a register, and gets memory only if someone asks."""

    op: str
    dtype: str
    shape: Shape
    operands: Sequence[Operand]
    group: _Group
    order: Shape | None  # Of its axes in memory, should it get any.
    view: View | None = None


Operand = Term | View


class Schedule:
    def __init__(self) -> None:
        self.layer = ""  # Of the op that is being added.
        self._order: list[tuple[Step | _Group, str]] = []
        self._open: dict[_Group, None] = {}
        self._open_reductions: list[_Group] = []
        self._writers: dict[Buffer, list[_Group]] = {}
        self._last_reader: dict[View, _Group] = {}

    def elementwise(self, op: str, dtype: str, shape: Shape, operands: Sequence[Operand]) -> Term:
        group, operands = self._join(_Group(shape, ops=1), operands)
        orders = (x.order if isinstance(x, Term) else layout.order_of(x) for x in operands)
        return Term(op, dtype, shape, operands, group, layout.prevailing(orders))

    def reduce(self, reducer: str, operand: Operand, axes: Shape, target: View) -> None:
        group, (operand,) = self._join(_Group(operand.shape, axes, ops=1), [operand])
        self._store(group, operand, target.broadcast_to(group.shape), reducer)
        self._open_reductions.append(group)

    def copy(self, operand: Operand, target: View) -> None:
        group, (operand,) = self._join(_Group(target.shape, ops=1), [operand])
        self._store(group, operand, target)

    def view(self, operand: Operand) -> View:
        """Where `operand` will be in memory. Call `complete` before reading it."""
        if isinstance(operand, View):
            return operand
        if operand.view is None:
            operand.view = layout.fresh_in(operand.order, operand.shape, operand.dtype)
            self._store(operand.group.find(), operand, operand.view)
        return operand.view

    def complete(self, view: View) -> View:
        """Schedule whatever still has to write to `view`."""
        self._close(self._writers.pop(view.buffer, ()))
        return view

    def append(self, step: Step) -> None:
        # A reduction that waited longer would keep its large input alive, and find it cold.
        self._close(self._open_reductions)
        self._open_reductions.clear()
        self._order.append((step, self.layer))

    def finish(self) -> list[Step]:
        self._close(list(self._open))
        steps: list[Step] = []
        for item, layer in self._order:
            if isinstance(item, _Group) and not item.stores:
                continue
            step = layout.in_memory_order(_as_loop(item)) if isinstance(item, _Group) else item
            if isinstance(step, Loop | Call):
                step.work = describe(step, layer)
            steps.append(step)
        return steps

    def _store(self, group: _Group, value: Operand, to: View, reducer: str | None = None) -> None:
        group.stores.append((value, to, reducer))
        self._writers.setdefault(to.buffer, []).append(group)

    def _close(self, groups: Iterable[_Group]) -> None:
        for group in map(_Group.find, groups):
            if group in self._open:
                del self._open[group]
                self._order.append((group, group.layer))

    def _join(self, group: _Group, operands: Sequence[Operand]) -> tuple[_Group, list[Operand]]:
        """Merge the group of a new op with its neighbours. Returns it, and the operands in it."""
        shape, group.layer = group.shape, self.layer
        operands = [
            x
            if isinstance(x, Term) and x.shape == shape
            else self.complete(self.view(x)).broadcast_to(shape)
            for x in operands
        ]
        self._open[group] = None
        producers = [x.group for x in operands if isinstance(x, Term)]
        # Loops that read the same array save a pass over it by running as one.
        siblings = [self._last_reader[x] for x in operands if x in self._last_reader]
        for neighbour in (*producers, *siblings):
            other = neighbour.find()
            if other is not group and other in self._open and group.can_absorb(other):
                other.ops += group.ops
                other.stores += group.stores
                other.reduced_axes = other.reduced_axes or group.reduced_axes
                del self._open[group]
                group.merged_into = group = other
        self._close(other for other in producers if other.find() is not group)

        operands = [
            self._import(x, group) if isinstance(x, Term) and x.group.find() is not group else x
            for x in operands
        ]
        for x in operands:
            if isinstance(x, View) and x.size > 1 and not x.is_broadcast:
                self._last_reader[x] = group
        return group, operands

    def _import(self, term: Term, group: _Group, depth: int = 0) -> Operand:
        """A result of an earlier loop: computed again if that moves no more memory, else loaded."""
        if term.view is not None or term.op not in _CHEAP_OPS or depth == _MAX_RECOMPUTED_OPS:
            return self.view(term)
        large = {x for x in term.operands if isinstance(x, Term) or not x.is_broadcast}
        unstored = [x for x in large if isinstance(x, Term) and x.view is None]
        if len(large) > 1 or any(ITEMSIZE[x.dtype] > ITEMSIZE[term.dtype] for x in unstored):
            return self.view(term)
        imported = {x: self._import(x, group, depth + 1) for x in large if isinstance(x, Term)}
        operands = [imported[x] if isinstance(x, Term) else x for x in term.operands]
        return Term(term.op, term.dtype, term.shape, operands, group, term.order)


def _as_loop(group: _Group) -> Loop:
    reads: dict[View, int] = {}
    terms: dict[Term, None] = {}

    def visit(x: Operand) -> None:
        if isinstance(x, View):
            reads.setdefault(x, len(reads))
        elif x not in terms:
            for operand in x.operands:
                visit(operand)
            terms[x] = None

    values, writes, reducers = zip(*group.stores)
    for value in values:
        visit(value)

    registers: dict[Operand, int] = dict(reads.items())
    body: dict[Instruction, int] = {}
    for term in terms:
        instruction = Instruction(term.op, term.dtype, tuple(registers[x] for x in term.operands))
        registers[term] = body.setdefault(instruction, len(reads) + len(body))
    results = tuple(Result(registers[value], reducer) for value, reducer in zip(values, reducers))
    return Loop(tuple(reads), writes, group.shape, tuple(body), results)
