"""Takes apart a loop's carry that each turn slices, updates in parts and joins again.

A decoder's cache is one such array. As separate carries its parts are updated in place, whereas the
whole would be copied on every turn.
"""

from collections.abc import Sequence

from rabbet.core.graph import Graph, Node, Value
from rabbet.core.simplify import simplify
from rabbet.core.tensors import Spec, Tensor
from rabbet.core.trace import tracing
from rabbet.ops.shapes import concatenate, reshape, slice_ranges, split
from rabbet.transforms.control.staging import Tensors


class _Joins:
    """Applies nodes, and looks through a join where only one of its parts is wanted."""

    def __init__(self) -> None:
        self._sources: dict[Tensor, Tensor] = {}
        self._parts: dict[Tensor, tuple[int, Tensors]] = {}

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        source = self._sources.get(x, x)
        self._sources[y := reshape(source, shape)] = source
        return y

    def concatenate(self, parts: Tensors, axis: int) -> Tensor:
        self._parts[y := concatenate(parts, axis)] = axis, parts
        return y

    def slice(self, x: Tensor, ranges: Sequence[range]) -> Tensor:
        (axis, parts), start = self._parts.get(x, (0, ())), 0
        for part in parts:
            wanted = ranges[axis]
            if wanted.step == 1 and start <= wanted.start < wanted.stop <= start + part.shape[axis]:
                within = range(wanted.start - start, wanted.stop - start)
                return self.slice(part, [*ranges[:axis], within, *ranges[axis + 1 :]])
            start += part.shape[axis]
        return slice_ranges(x, ranges)

    def apply(self, node: Node, inputs: Tensors) -> Tensors:
        name, params = node.primitive.name, node.params
        if name == "reshape":
            return [self.reshape(inputs[0], params["shape"])]
        if name == "concatenate":
            return [self.concatenate(inputs, params["axis"])]
        if name == "slice":
            return [self.slice(inputs[0], params["ranges"])]
        if name == "split" and inputs[0] in self._parts:
            axis, parts = self._parts[inputs[0]]
            if (axis, tuple(x.shape[axis] for x in parts)) == (params["axis"], params["sizes"]):
                return parts
        return node.apply(inputs)


class _Assembly:
    """The reshapes and joins by which a turn makes a carry from its `pieces`."""

    def __init__(self, value: Value, makers: dict[Value, Node]) -> None:
        maker = makers.get(value)
        op, self.shape = maker.primitive.name if maker else "", value.shape
        self.axis = maker.params["axis"] if maker and op == "concatenate" else None
        inputs = maker.inputs if maker and op in ("reshape", "concatenate") else ()
        self.parts = [_Assembly(x, makers) for x in inputs]
        self.pieces: list[Value] = [p for part in self.parts for p in part.pieces] or [value]
        self.is_updated: bool = op == "scatter" or any(part.is_updated for part in self.parts)

    def take_apart(self, x: Tensor) -> list[Tensor]:
        if not self.parts:
            return [x]
        if self.axis is None:
            return self.parts[0].take_apart(reshape(x, self.parts[0].shape))
        cuts = split(x, [part.shape[self.axis] for part in self.parts], self.axis)
        return [piece for part, cut in zip(self.parts, cuts) for piece in part.take_apart(cut)]

    def put_together(self, pieces: list[Tensor], joins: _Joins) -> Tensor:
        """Takes its own from the front of `pieces`."""
        parts = [part.put_together(pieces, joins) for part in self.parts]
        if not parts:
            return pieces.pop(0)
        if self.axis is None:
            return joins.reshape(parts[0], self.shape)
        return joins.concatenate(parts, self.axis)


def _assemblies(node: Node) -> list[_Assembly] | None:
    """One for each carry of a loop, if any is worth taking apart."""
    if "carried" not in node.params:
        return None
    (body,) = node.subgraphs
    makers = {value: inner for inner in body.nodes for value in inner.outputs}
    carries = body.outputs[: node.params["carried"]]
    found = [_Assembly(value, makers) for value in carries]
    worthwhile = [a.is_updated and len(a.pieces) > 1 for a in found]
    if not any(worthwhile):
        return None
    return [a if w else _Assembly(value, {}) for a, w, value in zip(found, worthwhile, carries)]


def _apply(node: Node, inputs: Tensors) -> Tensors:
    if (assemblies := _assemblies(node)) is None:
        return node.apply(inputs)
    (body,), carried = node.subgraphs, len(assemblies)
    made = (*(piece for a in assemblies for piece in a.pieces), *body.outputs[carried:])
    pieces = [piece for a, x in zip(assemblies, inputs) for piece in a.take_apart(x)]

    def together(parts: Tensors, joins: _Joins) -> list[Tensor]:
        rest = list(parts)
        return [*[a.put_together(rest, joins) for a in assemblies], *rest]

    with tracing() as trace:
        specs = [
            *(x.spec for x in pieces),
            *(Spec(x.shape, x.dtype) for x in body.inputs[carried:]),
        ]
        given, joins = list(map(trace.placeholder, specs)), _Joins()
        outputs = Graph(body.inputs, body.nodes, made).replay(together(given, joins), joins.apply)
    params = {**node.params, "graphs": (trace.graph(given, outputs),), "carried": len(pieces)}
    return together(node.primitive.bind([*pieces, *inputs[carried:]], params), _Joins())


def split_carries(graph: Graph) -> Graph:
    if not any(map(_assemblies, graph.nodes)):
        return graph
    with tracing() as trace:
        inputs = [trace.placeholder(Spec(x.shape, x.dtype)) for x in graph.inputs]
        outputs = graph.replay(inputs, _apply)
    return simplify(trace.graph(inputs, outputs))
