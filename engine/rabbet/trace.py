"""Recording primitives into a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from rabbet.context import context
from rabbet.graph import Graph, Node, Value
from rabbet.primitive import Params, Primitive
from rabbet.state import Cell, Frame
from rabbet.tensors import Spec, Tensor


class Trace(Frame):
    """Whatever the traced code takes from outside becomes an input of its graph: tensors of an
    enclosing trace are listed in `captured`, and cells in `initial`."""

    def __init__(self) -> None:
        super().__init__()
        self.outer = context.trace
        self.is_open = True
        self.nodes: list[Node] = []
        self.captured: dict[Tensor, Value] = {}
        self.initial: dict[Cell, Tensor] = {}

    def placeholder(self, spec: Spec) -> Tensor:
        return Tensor.standing_for(Value(*spec), self)

    def first_read(self, cell: Cell) -> Tensor:
        if cell not in self.initial:
            self.initial[cell] = self.placeholder(cell.spec)
        return self.initial[cell]

    def value_of(self, tensor: Tensor) -> Value:
        owner = tensor._trace
        if owner is self:
            return tensor._value
        if owner is None:
            return Value(tensor.shape, tensor.dtype, tensor.array)
        if tensor not in self.captured:
            if not self._is_inside(owner):
                raise tensor.misuse()
            self.captured[tensor] = Value(tensor.shape, tensor.dtype)
        return self.captured[tensor]

    def _is_inside(self, trace: Trace) -> bool:
        return self.outer is not None and (self.outer is trace or self.outer._is_inside(trace))

    def record(
        self, primitive: Primitive, inputs: Sequence[Tensor], params: Params, specs: list[Spec]
    ) -> list[Tensor]:
        outputs = tuple(Value(*spec) for spec in specs)
        values = tuple(map(self.value_of, inputs))
        self.nodes.append(Node(primitive, values, params, outputs, context.layer))
        return [Tensor.standing_for(value, self) for value in outputs]

    def capture(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """All that a graph with these outputs takes from enclosing traces."""
        for tensor in outputs:
            self.value_of(tensor)
        return list(self.captured)

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        values = (tuple(map(self.value_of, tensors)) for tensors in (inputs, outputs))
        return Graph(next(values), tuple(self.nodes), next(values))


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace()
    try:
        with context.using(trace=trace, frame=trace, tapes=()):
            yield trace
    finally:
        trace.is_open = False
