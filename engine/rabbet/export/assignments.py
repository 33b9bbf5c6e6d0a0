"""An exported model keeps no state from one call to the next."""

from rabbet.core.context import context
from rabbet.core.errors import locate
from rabbet.core.graph import Graph
from rabbet.core.simplify import remove_dead_nodes
from rabbet.core.trace import Traced


def without_assignments(traced: Traced, target: str) -> Graph:
    """The graph of the results alone. It raises if one reads a variable that is also assigned.

    No result can tell of any other assignment. Keras's RNNs, for one, advance their dropout's seed
    even when they predict.
    """
    graph, _, written = traced
    results = remove_dead_nodes(Graph(graph.inputs, graph.nodes, graph.outputs[written:]))
    read = {*results.outputs, *(x for node in results.nodes for x in node.inputs)}
    pairs = zip(graph.inputs, graph.outputs[:written])
    if state := {new for old, new in pairs if new is not old and old in read}:
        layers = (node.layer for node in graph.nodes if not state.isdisjoint(node.outputs))
        with context.using(layer=next(layers, "")):
            raise ValueError(
                f"{locate('assign')} cannot be exported to {target}: a model there keeps no state "
                "from one call to the next, not even a random seed."
            )
    return results
