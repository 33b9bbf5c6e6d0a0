"""Gathers element-wise ops and reductions into loops, in one pass over a graph.

A cluster of ops stays *open*, with no place in the order yet, until something outside it needs one
of its results. Open clusters read only what is already scheduled, so merging two can never make a
cycle. Clusters that nothing waits for, such as an optimizer's updates, end up last.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rabbet.compiler import layout
from rabbet.compiler.work import work_of_loop
from rabbet.core.primitive import Elementwise
from rabbet_kernels.ir.dtypes import HALVES, ITEMSIZE, Shape
from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.plan import Instruction, Loop, Result, Step

_MAX_CLUSTER_OPS = 96  # Bounds a kernel's compile time and its need for registers.
_MAX_RECOMPUTED_OPS = 5
_ARITHMETIC = "add", "subtract", "multiply"


@dataclass(eq=False)
class _Cluster:
    shape: Shape
    reduced_axes: Shape | None = None
    ops: int = 0
    layer: str = ""
    stores: list[tuple[Fusible, View, str | None]] = field(default_factory=list)
    merged_into: _Cluster | None = None

    def find(self) -> _Cluster:
        cluster = self
        while cluster.merged_into is not None:
            cluster = cluster.merged_into
        return cluster

    def can_absorb(self, other: _Cluster) -> bool:
        axes = {self.reduced_axes, other.reduced_axes} - {None}
        return len(axes) < 2 and self.ops + other.ops < _MAX_CLUSTER_OPS

    def absorb(self, other: _Cluster) -> None:
        self.ops += other.ops
        self.stores += other.stores
        self.reduced_axes = self.reduced_axes or other.reduced_axes
        other.merged_into = self


@dataclass(eq=False, slots=True)
class Expression:
    """An element-wise result. It lives in a register, and gets memory only if someone asks."""

    op: Elementwise
    dtype: str
    shape: Shape
    operands: Sequence[Fusible]
    cluster: _Cluster
    order: Shape | None  # Of its axes in memory, should it get any.
    view: View | None = None


Fusible = Expression | View
_Entry = tuple[Step | _Cluster, str]  # With the name of its layer.


class Fuser:
    def __init__(self, saves_passes: bool) -> None:
        self._saves_passes = saves_passes  # As `Device` has it.
        self.layer = ""  # Of the op that is being added.
        self._order: list[_Entry] = []
        self._open: dict[_Cluster, None] = {}
        self._open_reductions: list[_Cluster] = []
        self._writers: dict[Buffer, list[_Cluster]] = {}
        self._last_reader: dict[View, _Cluster] = {}
        self._stored: dict[View, Expression] = {}

    def elementwise(
        self, op: Elementwise, dtype: str, shape: Shape, operands: Sequence[Fusible]
    ) -> Expression:
        cluster, operands = self._join(_Cluster(shape, ops=1), operands)
        orders = (x.order if isinstance(x, Expression) else layout.order_of(x) for x in operands)
        return Expression(op, dtype, shape, operands, cluster, layout.prevailing(orders))

    def reduce(self, reducer: str, operand: Fusible, axes: Shape, target: View) -> None:
        cluster, (operand,) = self._join(_Cluster(operand.shape, axes, ops=1), [operand])
        self._store(cluster, operand, target.broadcast_to(cluster.shape), reducer)
        self._open_reductions.append(cluster)

    def copy(self, operand: Fusible, target: View) -> None:
        cluster, (operand,) = self._join(_Cluster(target.shape, ops=1), [operand])
        self._store(cluster, operand, target)

    def copy_on_the_way(self, source: View, target: View) -> None:
        """In a loop of that shape that is still to run, so that this may overwrite `source`."""
        cluster, _ = self._join(_Cluster(target.shape, ops=1), [source])
        self._store(cluster, source, target)
        hosts = [
            other for other in self._open if other.shape == target.shape and other is not cluster
        ]
        if cluster.ops == 1 and source.is_contiguous:
            self._merge(cluster, hosts[-1:])

    def view(self, operand: Fusible) -> View:
        """Where `operand` will be in memory. Call `complete` before reading it."""
        if isinstance(operand, View):
            return operand
        if operand.view is None:
            operand.view = layout.fresh_in(operand.order, operand.shape, operand.dtype)
            self._store(operand.cluster.find(), operand, operand.view)
            self._stored[operand.view] = operand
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
        for item, layer in _with_reductions_together(self._order):
            step = item if isinstance(item, Step) else _as_loop(item, self._stored)
            if isinstance(step, Loop):
                step.work = work_of_loop(step, layer)
            steps.append(step)
        return steps

    def _store(
        self, cluster: _Cluster, value: Fusible, to: View, reducer: str | None = None
    ) -> None:
        cluster.stores.append((value, to, reducer))
        self._writers.setdefault(to.buffer, []).append(cluster)

    def _close(self, clusters: Iterable[_Cluster]) -> None:
        for cluster in map(_Cluster.find, clusters):
            if cluster in self._open:
                del self._open[cluster]
                self._order.append((cluster, cluster.layer))

    def _join(
        self, cluster: _Cluster, operands: Sequence[Fusible]
    ) -> tuple[_Cluster, list[Fusible]]:
        """Merge the cluster of a new op with its neighbours. Returns it, and the operands in it."""
        shape, cluster.layer = cluster.shape, self.layer
        operands = [
            x
            if isinstance(x, Expression) and x.shape == shape
            else self.complete(self.view(x)).broadcast_to(shape)
            for x in operands
        ]
        self._open[cluster] = None
        producers = [x.cluster for x in operands if isinstance(x, Expression)]
        cluster = self._merge(cluster, producers)
        self._close(other for other in producers if other.find() is not cluster)

        read: list[View] = []
        operands = [
            x
            if isinstance(x, Expression) and x.cluster.find() is cluster
            else self._import(x, cluster, read)
            for x in operands
        ]
        # Loops that read the same array save a pass over it by running as one.
        cluster = self._merge(
            cluster, [self._last_reader[x] for x in read if x in self._last_reader]
        )
        self._last_reader.update((x, cluster) for x in read if x.size > 1 and not x.is_broadcast)
        return cluster, operands

    def _merge(self, cluster: _Cluster, neighbours: Iterable[_Cluster]) -> _Cluster:
        for other in map(_Cluster.find, neighbours):
            if other is not cluster and other in self._open and cluster.can_absorb(other):
                other.absorb(cluster)
                del self._open[cluster]
                cluster = other
        return cluster

    def _import(self, x: Fusible, cluster: _Cluster, read: list[View], depth: int = 0) -> Fusible:
        """A result of an earlier loop: computed again if that moves no more memory, else loaded.

        What has to be loaded is added to `read`.
        """
        if isinstance(x, View) or depth == _MAX_RECOMPUTED_OPS or not self._recomputes(x):
            read.append(self.view(x))
            return read[-1]
        imported = {y: self._import(y, cluster, read, depth + 1) for y in dict.fromkeys(x.operands)}
        operands = [imported[y] for y in x.operands]
        return Expression(x.op, x.dtype, x.shape, operands, cluster, x.order)

    def _recomputes(self, x: Expression) -> bool:
        """Rounding a half in each loop that reads it takes a CPU longer than storing it once."""
        is_rounded = x.dtype in HALVES and x.op.name in _ARITHMETIC
        return _is_worth_recomputing(x) and (self._saves_passes or not is_rounded)


def _with_reductions_together(order: Sequence[_Entry]) -> list[_Entry]:
    """A loop that only reduces joins an earlier one over the same array and axes, if it can.

    So a metric, which is traced after the backward pass, reads the logits along with the loss.
    """
    kept: list[_Entry] = []
    written: dict[Buffer, int] = {}
    reducers = collections.defaultdict[View, list[tuple[int, _Cluster]]](list)
    for time, (item, layer) in enumerate(order):
        if isinstance(item, Step):
            written.update((view.buffer, time) for view in item.writes)
            kept.append((item, layer))
            continue
        reads = _inputs(item) if item.reduced_axes else []
        ready = max((written.get(view.buffer, -1) for view in reads), default=-1)
        large = [view for view in reads if not view.is_broadcast]
        hosts = [
            (start, host)
            for view in large
            for start, host in reducers[view]
            if start > ready and host.can_absorb(item)
        ]
        if hosts and all(reducer for _, _, reducer in item.stores):
            time, host = hosts[0]
            host.absorb(item)
        elif item.stores:
            kept.append((item, layer))
            for view in large:
                reducers[view].append((time, item))
        written.update(
            (to.buffer, max(time, written.get(to.buffer, 0))) for _, to, _ in item.stores
        )
    return kept


def _is_worth_recomputing(expression: Expression) -> bool:
    if expression.view is not None or not expression.op.is_cheap:
        return False
    large = {x for x in expression.operands if isinstance(x, Expression) or not x.is_broadcast}
    unstored = [x for x in large if isinstance(x, Expression) and x.view is None]
    return len(large) <= 1 and all(
        ITEMSIZE[x.dtype] <= ITEMSIZE[expression.dtype] for x in unstored
    )


def _visit(x: Fusible, recomputed: Mapping[View, Expression], found: dict[Fusible, None]) -> None:
    """As a closure that calls itself, it would keep `found` alive until garbage is collected."""
    if x in found:
        return
    if isinstance(x, Expression):
        for operand in x.operands:
            _visit(operand, recomputed, found)
    elif x in recomputed:
        _visit(recomputed[x], recomputed, found)
    found[x] = None


def _in_order(cluster: _Cluster, recomputed: Mapping[View, Expression]) -> list[Fusible]:
    """All that the cluster's results need, each after what it is computed from."""
    found: dict[Fusible, None] = {}
    for value, _, _ in cluster.stores:
        _visit(value, recomputed, found)
    return list(found)


def _inputs(cluster: _Cluster) -> list[View]:
    return [x for x in _in_order(cluster, {}) if isinstance(x, View)]


def _follows_from(x: Fusible, inputs: Collection[View], depth: int = 0) -> bool:
    if isinstance(x, View):
        return x.is_broadcast or x in inputs
    is_cheap = x.op.is_cheap and depth < _MAX_RECOMPUTED_OPS
    return is_cheap and all(_follows_from(y, inputs, depth + 1) for y in x.operands)


def _as_loop(cluster: _Cluster, stored: Mapping[View, Expression]) -> Loop:
    """An input that follows cheaply from the others, as a ReLU's mask does, is not loaded."""
    inputs = _inputs(cluster)
    recomputed = {x: stored[x] for x in inputs if x in stored and _follows_from(stored[x], inputs)}
    needed = _in_order(cluster, recomputed)
    reads = tuple(x for x in needed if isinstance(x, View) and x not in recomputed)

    registers: dict[Fusible, int] = {view: i for i, view in enumerate(reads)}
    body: dict[Instruction, int] = {}
    for x in needed:
        if isinstance(x, Expression):
            instruction = Instruction(x.op.name, x.dtype, tuple(registers[y] for y in x.operands))
            registers[x] = body.setdefault(instruction, len(reads) + len(body))
        elif x in recomputed:
            registers[x] = registers[recomputed[x]]
    values, writes, reducers = zip(*cluster.stores)
    results = tuple(Result(registers[value], reducer) for value, reducer in zip(values, reducers))
    return layout.in_memory_order(Loop(reads, writes, cluster.shape, tuple(body), results))
