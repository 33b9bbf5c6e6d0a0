"""Makes an update of a table touch only the rows that a lookup used, where that changes nothing.

A lookup's gradient is zero outside its rows. This follows that zero through element-wise ops: if a
variable's new value is then its old one outside those rows, only they are computed and written.
It knows no optimizer. Plain SGD and Adagrad pass the test, and momentum or decay fails it.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rabbet.core.graph import Graph, Node, Value
from rabbet.core.primitive import Elementwise, identity
from rabbet.core.simplify import simplify
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Trace, tracing
from rabbet.ops.creation import cast, zeros_like
from rabbet.ops.elementwise import where
from rabbet.ops.indexing import argsort, gather, scatter
from rabbet.ops.reductions import cumsum
from rabbet.ops.shapes import concatenate, reshape

_Outside = enum.Enum("_Outside", "ZERO UNKNOWN")
_ZERO = _Outside.ZERO


class _Fact(NamedTuple):
    """A value is computed from some scatters into zeros, and equals `outside` on other rows."""

    scatters: tuple[Node, ...]
    outside: Value | _Outside
    is_their_sum: bool = False


def _scalar(value: Value | _Outside) -> float | None:
    is_known = isinstance(value, Value) and value.constant is not None and not value.shape
    return value.constant.item() if is_known else None  # type: ignore[union-attr]


def _outside(op: str, operands: Sequence[Value | _Outside]) -> Value | _Outside:
    """Factors are taken to be finite, and divisors not to be zero."""
    first, last = operands[0], operands[-1]
    if op in ("add", "subtract") and last is _ZERO:
        return first
    if op == "add" and first is _ZERO:
        return last
    limit = _scalar(last)
    stays_zero = {
        **dict.fromkeys(("negative", "cast", "abs", "sqrt", "divide", "multiply"), True),
        "maximum": limit is not None and limit <= 0,
        "minimum": limit is not None and limit >= 0,
    }
    is_zero = (first is _ZERO and stays_zero.get(op)) or (last is _ZERO and op == "multiply")
    return _ZERO if is_zero else _Outside.UNKNOWN


def _facts(graph: Graph) -> dict[Value, _Fact]:
    facts: dict[Value, _Fact] = {}
    zeros: set[Value] = set()
    for node in graph.nodes:
        op, known = node.primitive.name, [facts[x] for x in node.inputs if x in facts]
        if op == "broadcast_to" and _scalar(node.inputs[0]) == 0:
            zeros.add(node.outputs[0])
        elif op == "scatter" and node.inputs[0] in zeros:
            if node.params == {"axis": 0, "add": True}:
                facts[node.outputs[0]] = _Fact((node,), _ZERO, is_their_sum=True)
        elif known and isinstance(node.primitive, Elementwise):
            (out,) = node.outputs
            if any(x.shape != out.shape for x in node.inputs if x in facts):
                continue
            if op == "add" and [fact.is_their_sum for fact in known] == [True, True]:
                facts[out] = _Fact(known[0].scatters + known[1].scatters, _ZERO, is_their_sum=True)
            elif all(fact.scatters is known[0].scatters for fact in known):
                operands = [facts[x].outside if x in facts else x for x in node.inputs]
                facts[out] = _Fact(known[0].scatters, _outside(op, operands))
    return facts


class _Rows:
    """Values on the rows of some scatters. A row that is used again has the same values again."""

    def __init__(self, graph: Graph, facts: dict[Value, _Fact], like: Value, trace: Trace) -> None:
        self._facts, self._trace = facts, trace
        self._makers = {node.outputs[0]: node for node in graph.nodes if node.outputs}
        parts = [list(map(self.whole, node.inputs[1:])) for node in facts[like].scatters]
        positions = concatenate([reshape(p, -1) for p, _ in parts])
        updates = concatenate([reshape(u, (p.size, *like.shape[1:])) for p, u in parts])

        order = cast(argsort(positions), "int64")
        self.rows = gather(positions, order, axis=0)
        is_first = concatenate([[True], self.rows[1:] != self.rows[:-1]])
        self._is_first = reshape(is_first, (-1, *[1] * (updates.ndim - 1)))
        runs = cast(cumsum(is_first, 0) - 1, "int64")
        sums = scatter(zeros_like(updates), runs, gather(updates, order, axis=0), axis=0, add=True)
        self._sums = gather(sums, runs, axis=0)
        self._shape = like.shape
        self.of = functools.cache(self._of)

    def whole(self, value: Value) -> Tensor:
        if value.constant is not None:
            return Tensor.holding(value.constant)
        return Tensor.standing_for(value, self._trace)

    def _of(self, value: Value) -> Tensor:
        if value not in self._facts:
            has_rows = len(value.shape) == len(self._shape) and value.shape[0] > 1
            return gather(self.whole(value), self.rows, axis=0) if has_rows else self.whole(value)
        if self._facts[value].is_their_sum:
            return self._sums
        node = self._makers[value]
        return node.apply(list(map(self.of, node.inputs)))[0]

    def once_each(self, value: Value) -> Tensor:
        return where(self._is_first, self.of(value), 0)


def _is_worth_it(fact: _Fact, table: Value) -> bool:
    used = sum(math.prod(node.inputs[1].shape) for node in fact.scatters)
    return 0 < 2 * used <= table.shape[0]


def update_used_rows(graph: Graph, updates: int) -> Graph:
    """The first `updates` outputs overwrite the inputs at the same positions."""
    facts = _facts(graph)
    sparse = {
        i: new
        for i, (old, new) in enumerate(zip(graph.inputs[:updates], graph.outputs))
        if new in facts and facts[new].outside is old and _is_worth_it(facts[new], old)
    }
    if not sparse:
        return graph
    rewritten, outputs = {id(facts[new].scatters) for new in sparse.values()}, list(graph.outputs)
    with tracing() as trace:
        made: dict[int, _Rows] = {}

        def rows_for(value: Value) -> _Rows:
            key = id(facts[value].scatters)
            if key not in made:
                made[key] = _Rows(graph, facts, value, trace)
            return made[key]

        for node in graph.nodes:
            fact = facts.get(node.inputs[0]) if node.primitive.name == "reduce_sum" else None
            is_sparse = fact and fact.outside is _ZERO and id(fact.scatters) in rewritten
            if is_sparse and 0 in node.params["axes"]:  # A norm, for clipping.
                (total,) = node.apply([rows_for(node.inputs[0]).once_each(node.inputs[0])])
                node = Node(identity, (trace.value_of(total),), {}, node.outputs, node.layer)
            trace.nodes.append(node)
        # Every read of a table comes before any write, so that the writes can be in place.
        values = {i: rows_for(new).of(new) for i, new in sparse.items()}
        for i, new in sparse.items():
            rows = rows_for(new)
            table = scatter(rows.whole(graph.inputs[i]), rows.rows, values[i], axis=0, add=False)
            outputs[i] = trace.value_of(table)
    return simplify(Graph(graph.inputs, tuple(trace.nodes), tuple(outputs)))
