"""Recording primitives into a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from rabbet.core.context import TapeLike, context
from rabbet.core.errors import TracingError, locate, running_code
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Params, Primitive
from rabbet.core.simplify import simplify
from rabbet.core.spec import Spec, Value
from rabbet.core.state import Cell, Frame
from rabbet.core.tensors import Tensor
from rabbet_kernels.ir.dtypes import Array


class Traced(NamedTuple):
    """The graph takes the value of each of `cells`, then the arguments. It returns a new value
    for each of the first `written` cells, then the results."""

    graph: Graph
    cells: tuple[Cell, ...]
    written: int


class Trace(Frame):
    """Whatever the traced code takes from outside becomes an input of its graph: tensors of an
    enclosing trace are listed in `captured`, and cells in `initial`."""

    def __init__(self, is_replayed: bool) -> None:
        super().__init__()
        self.outer, self.is_replayed = current_trace(), is_replayed
        self._tapes: tuple[TapeLike, ...] = (
            *context.tapes,
            *(self.outer._tapes if self.outer else ()),
        )
        self.is_open = True
        self.nodes: list[Node] = []
        self._producers: dict[Value, Node] = {}  # Of the first `_indexed` nodes.
        self._indexed = 0
        self.captured: dict[Tensor, Value] = {}
        self.initial: dict[Cell, Tensor] = {}

    def placeholder(self, spec: Spec) -> Tensor:
        return Tensor.standing_for(Value(*spec), self)

    def first_read(self, cell: Cell) -> Tensor:
        if cell not in self.initial:
            self.initial[cell] = self.placeholder(cell.spec)
        return self.initial[cell]

    def guess(self, tensor: Tensor) -> Array | None:
        """Values made up for a tensor that has none, which only shape inference can do with."""
        return self.outer.guess(tensor) if self.outer else None

    def demand_values(self, tensor: Tensor, op: str | None) -> Array:
        """Some code wants the values of one of this trace's tensors: `op`, if it is an op."""
        values = self.guess(tensor) if self.is_open else None
        if values is None:
            raise self._misuse(tensor, op)
        return values

    def _misuse(self, tensor: Tensor, op: str | None = None) -> TracingError:
        if not self.is_open:
            return TracingError(
                f"A traced tensor ({tensor.spec}) was used after its trace had ended. Return it "
                "from the compiled function, branch or loop that made it, or assign it to a "
                "variable."
            )
        if op is not None:
            return TracingError(
                f"{locate(op)} cannot be traced: the shape of its result depends on the values "
                f"of a tensor ({tensor.spec}), and a compiled step's shapes are fixed."
            )
        return TracingError(
            f"{running_code()} needs the value of a tensor ({tensor.spec}) that is being "
            "traced, and has none yet. Use `cond` or `where` in place of `if`, and tensor ops "
            "in place of NumPy, `int` and `float`."
        )

    def varies(self, tensor: Tensor) -> bool:
        """False for a constant. One that an eager tape follows is none: it needs a gradient."""
        return tensor.is_traced or any(tape.follows(tensor) for tape in self._tapes)

    def value_of(self, tensor: Tensor) -> Value:
        owner = tensor._trace
        if owner is self:
            return tensor._value
        if not self.varies(tensor):
            return Value(tensor.shape, tensor.dtype, tensor.array)
        if tensor not in self.captured:
            if isinstance(owner, Trace) and not self._is_inside(owner):
                raise owner._misuse(tensor)
            self.captured[tensor] = Value(tensor.shape, tensor.dtype)
        return self.captured[tensor]

    def tensor_for(self, value: Value) -> Tensor:
        """A new tensor, so no tape follows it."""
        if value.constant is not None:
            return Tensor.holding(value.constant)
        return Tensor.standing_for(value, self)

    def producer(self, value: Value) -> Node | None:
        """The node that computes `value`. An input or a constant has none."""
        self._producers.update((y, n) for n in self.nodes[self._indexed :] for y in n.outputs)
        self._indexed = len(self.nodes)
        return self._producers.get(value)

    def _is_inside(self, trace: Trace) -> bool:
        return self.outer is not None and (self.outer is trace or self.outer._is_inside(trace))

    def apply(
        self, primitive: Primitive, inputs: Sequence[Tensor], params: Params, specs: list[Spec]
    ) -> list[Tensor]:
        folded = [] if any(map(self.varies, inputs)) else primitive.fold(inputs, params, specs)
        return folded or self.record(primitive, inputs, params, specs)

    def record(
        self, primitive: Primitive, inputs: Sequence[Tensor], params: Params, specs: list[Spec]
    ) -> list[Tensor]:
        outputs = tuple(Value(*spec) for spec in specs)
        values = tuple(map(self.value_of, inputs))
        self.nodes.append(Node(primitive, values, params, outputs, context.layer))
        return [Tensor.standing_for(value, self) for value in outputs]

    def redefine(
        self, alias: Primitive, inputs: Sequence[Tensor], params: Params, outputs: Sequence[Tensor]
    ) -> None:
        """Record an alias, and let existing tensors of equal value stand for its outputs."""
        for old, new in zip(outputs, self.record(alias, inputs, params, [y.spec for y in outputs])):
            old._value = new._value

    def capture(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """All that a graph with these outputs takes from enclosing traces."""
        for tensor in outputs:
            self.value_of(tensor)
        return list(self.captured)

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        values = (tuple(map(self.value_of, tensors)) for tensors in (inputs, outputs))
        return Graph(next(values), tuple(self.nodes), next(values))

    def whole(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> Traced:
        """The function, with the variables that it uses."""
        cells = tuple({**self.written, **self.initial})
        graph = self.graph(
            [*map(self.first_read, cells), *arguments], [*self.written.values(), *results]
        )
        return Traced(graph, cells, len(self.written))

    def finish(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> Traced:
        """`whole`, simplified. It can no longer be differentiated."""
        traced = self.whole(arguments, results)
        return traced._replace(graph=simplify(traced.graph))


def current_trace() -> Trace | None:
    return cast(Trace | None, context.trace)


@contextlib.contextmanager
def tracing(is_replayed: bool = True, kind: type[Trace] = Trace) -> Iterator[Trace]:
    trace = kind(is_replayed)
    try:
        with context.using(trace=trace, frame=trace, tapes=()):
            yield trace
    finally:
        trace.is_open = False
