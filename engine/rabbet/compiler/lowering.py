"""Turns the nodes of a graph into steps on views."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rabbet.compiler.fusion import Operand, Schedule
from rabbet.compiler.hoisting import hoist, mark_invariant_reads
from rabbet.compiler.placement import deliver
from rabbet.core.graph import Graph, Node, Value
from rabbet.core.primitive import Assembly, Control, Elementwise, Movement, Reduction
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.memory import Buffer, Cursor, View
from rabbet_kernels.ir.plan import Branch, Call, Loop, Repeat, Step


def lower(
    graph: Graph,
    inputs: Sequence[View],
    targets: Sequence[View],
    device: Device,
    moving: Collection[Buffer] = (),
) -> list[Step]:
    """Steps that compute `graph` from `inputs` into contiguous `targets`, which may be inputs.

    For a body whose invariant steps will be hoisted, `moving` has what changes from turn to turn.
    """
    lowering = _Lowering(device, dict(zip(graph.inputs, inputs, strict=True)))
    for node in graph.nodes:
        lowering.add(node)

    # Each result gets a buffer to itself, which `deliver` then tries to merge with its target.
    taken = {view.buffer for view in inputs}
    moves = []
    for value, target in zip(graph.outputs, targets, strict=True):
        if target.size and lowering.operand(value) != target:
            moves.append((lowering.own_buffer(value, taken), target))
    scheduled = lowering.schedule.finish()
    if moving:
        mark_invariant_reads(scheduled, moving)
    steps: list[Step] = []
    for step in scheduled:
        steps += device.specialize(step) if isinstance(step, Loop | Call) else [step]
    return deliver(steps, moves, device)


def _fresh(value: Value | Operand) -> View:
    return View.fresh(value.shape, value.dtype)


class _Lowering:
    def __init__(self, device: Device, inputs: dict[Value, View]) -> None:
        self.device = device
        self.schedule = Schedule()
        self._operands: dict[Value, Operand] = dict(inputs.items())

    def operand(self, value: Value) -> Operand:
        if value.constant is not None and value not in self._operands:
            self._operands[value] = View.of_constant(value.constant)
        return self._operands[value]

    def own_buffer(self, value: Value, taken: set[Buffer]) -> View:
        operand = self.operand(value)
        view = self.schedule.view(operand)
        if not view.is_whole_buffer or view.buffer in taken or view.buffer.constant is not None:
            view = self._copy(operand, _fresh(value))
        taken.add(view.buffer)
        return view

    def add(self, node: Node) -> None:
        self.schedule.layer = node.layer
        inputs = [self.operand(value) for value in node.inputs]
        self._operands.update(zip(node.outputs, self._outputs(node, inputs), strict=True))

    def _outputs(self, node: Node, inputs: list[Operand]) -> Sequence[Operand]:
        primitive, params = node.primitive, node.params
        if isinstance(primitive, Movement):
            return self._move(primitive, node, inputs[0])
        if isinstance(primitive, Control):
            return getattr(self, f"_{primitive.name}")(node, inputs)

        out, dtypes = node.outputs[0], [x.dtype for x in (*node.inputs, node.outputs[0])]
        if isinstance(primitive, Elementwise) and self.device.can_fuse(primitive.name, dtypes):
            return [self.schedule.elementwise(primitive.name, out.dtype, out.shape, inputs)]
        outputs = [_fresh(value) for value in node.outputs]
        if isinstance(primitive, Reduction) and self.device.can_fuse(primitive.reducer, dtypes):
            self.schedule.reduce(primitive.reducer, inputs[0], params["axes"], outputs[0])
        elif isinstance(primitive, Assembly):
            parts = primitive.parts(outputs[0], [x.shape for x in inputs], **params)
            if sum(part.size for part in parts) < outputs[0].size:
                self.schedule.append(Loop.fill(outputs[0], 0))
            for operand, part in zip(inputs, parts):
                self._copy(operand, part)
        else:
            self.schedule.append(Call(self._ready(inputs), tuple(outputs), primitive.name, params))
        return outputs

    def _ready(self, operands: Sequence[Operand]) -> tuple[View, ...]:
        return tuple(self.schedule.complete(self.schedule.view(x)) for x in operands)

    def _copy(self, operand: Operand, target: View) -> View:
        self.schedule.copy(operand, target)
        return target

    def _move(self, primitive: Movement, node: Node, operand: Operand) -> list[View]:
        views = primitive.view(self.schedule.view(operand), **node.params)
        if views is None:
            views = primitive.view(self._copy(operand, _fresh(operand)), **node.params)
        assert views is not None
        return views if isinstance(views, list) else [views]

    def _switch(self, node: Node, operands: list[Operand]) -> list[View]:
        reads, outputs = self._ready(operands), [_fresh(value) for value in node.outputs]
        cases = tuple(lower(graph, reads[1:], outputs, self.device) for graph in node.subgraphs)
        self.schedule.append(Branch(reads, tuple(outputs), cases))
        return outputs

    def _start_loop(self, node: Node, operands: list[Operand]) -> tuple[tuple[View, ...], ...]:
        """The loop's own copy of its carry, and its other inputs."""
        carried = node.params["carried"]
        carry = [self._copy(x, _fresh(x)) for x in operands[:carried]]
        return self._ready(carry), self._ready(operands[carried:])

    def _while_loop(self, node: Node, operands: list[Operand]) -> Sequence[View]:
        carry, fixed = self._start_loop(node, operands)
        body = lower(node.subgraphs[0], [*carry, *fixed], carry, self.device)
        self.schedule.append(Repeat((*carry, *fixed), carry, body, turns=carry[0], cursors=()))
        return carry

    def _scan(self, node: Node, operands: list[Operand]) -> Sequence[View]:
        carry, rest = self._start_loop(node, operands)
        length, scanned = node.params["length"], node.params["scanned"]
        stacks = [_fresh(value) for value in node.outputs[len(carry) :]]

        def cursor(sequence: View) -> Cursor:
            order = range(length)[:: -1 if node.params["reverse"] else 1]
            return Cursor(sequence.slice([order, *map(range, sequence.shape[1:])]))

        xs, ys = [cursor(x) for x in rest[:scanned]], [cursor(y) for y in stacks]
        inputs = [*carry, *(x.item for x in xs), *rest[scanned:]]
        targets = [*carry, *(y.item for y in ys)]
        moving = [*(view.buffer for view in carry), *xs, *ys] if length > 1 else []
        body = lower(node.subgraphs[0], inputs, targets, self.device, moving)
        before, body = hoist(body, moving) if moving else ([], body)
        for step in before:
            self.schedule.append(step)
        # What the loop reads stays alive until its last turn.
        needed = {view.buffer for step in body for view in step.reads}
        prepared = (view for step in before for view in step.writes if view.buffer in needed)
        reads = (*carry, *rest, *prepared)
        self.schedule.append(Repeat(reads, (*carry, *stacks), body, length, (*xs, *ys)))
        return [*carry, *stacks]
