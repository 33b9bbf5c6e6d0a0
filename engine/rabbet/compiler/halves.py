"""Cuts a function and its gradient into two graphs, for a caller that does its own work between.

The first half hands residuals to the second. Those are the arrays that it has to store anyway, and
whatever would be dear to compute again from them.
"""

from collections.abc import Iterable, Sequence

from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Elementwise, Movement, Reduction
from rabbet.core.simplify import remove_dead_nodes
from rabbet.core.spec import Value

# A cheap value is computed again from residuals of up to so many times its size.
_MAX_GROWTH = 1.5


def _nbytes(values: Iterable[Value]) -> int:
    return sum(x.nbytes for x in values)


def _forward_nodes(graph: Graph, seeds: Sequence[Value], results: Sequence[Value]) -> list[Node]:
    late = set(seeds)
    for node in graph.nodes:
        if not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    needed, nodes = set(results), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or (
            node.has_effect and late.isdisjoint(node.inputs)
        ):
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _stored(nodes: Sequence[Node], results: Sequence[Value]) -> set[Value]:
    """The values that no loop can keep to itself."""
    stored = set(results)
    for node in reversed(nodes):
        is_view = isinstance(node.primitive, Movement)
        is_fused = is_view or isinstance(node.primitive, Elementwise | Reduction)
        if not is_fused or (is_view and not stored.isdisjoint(node.outputs)):
            stored.update(node.inputs)
    return stored


def _worth_repeating(nodes: Sequence[Node], stored: set[Value]) -> list[Node]:
    residuals: dict[Value, set[Value]] = {}  # What the second half would need for each value.
    repeated = []
    for node in nodes:
        primitive, first = node.primitive, node.outputs[:1]
        sources = {kept for x in node.inputs for kept in residuals.get(x, ())}
        is_cheap = isinstance(primitive, Elementwise) and primitive.is_cheap
        is_lean = stored.isdisjoint(first) and _nbytes(sources) <= _MAX_GROWTH * _nbytes(first)
        if isinstance(primitive, Movement) or (is_cheap and is_lean):
            repeated.append(node)
            residuals.update(dict.fromkeys(node.outputs, sources))
        else:
            residuals.update({y: {y} for y in node.outputs})
    return repeated


def cut_in_halves(graph: Graph, arguments: int, results: int) -> tuple[Graph, Graph]:
    """`graph` takes so many arguments and then seeds, and gives so many results and then gradients.

    The first half takes the arguments, and gives the results and then more residuals. The second
    takes some of its inputs and outputs, then the seeds, and gives the gradients.
    """
    given, seeds = graph.inputs[:arguments], graph.inputs[arguments:]
    returned, gradients = graph.outputs[:results], graph.outputs[results:]
    forward = _forward_nodes(graph, seeds, returned)
    once = {*map(id, forward)} - {*map(id, _worth_repeating(forward, _stored(forward, returned)))}
    rest = tuple(node for node in graph.nodes if id(node) not in once)
    backward = remove_dead_nodes(Graph((), rest, gradients)).nodes

    read = {*gradients, *(x for node in backward for x in node.inputs)}
    made = (y for node in forward if id(node) in once for y in node.outputs)
    taken = [x for x in (*given, *made) if x in read]
    known = {*given, *returned}
    outputs = *returned, *(x for x in taken if x not in known)
    return (
        remove_dead_nodes(Graph(given, tuple(forward), outputs)),
        Graph((*taken, *seeds), backward, gradients),
    )
