"""Passes that make a graph smaller without changing what it computes or raises."""

import dataclasses
from collections.abc import Hashable

from rabbet.graph import Graph, Node, Value
from rabbet.primitive import Alias, Collective, Control


def simplify(graph: Graph) -> Graph:
    return remove_dead_nodes(merge_duplicates(graph))


def merge_duplicates(graph: Graph) -> Graph:
    """Drop aliases, and compute equal nodes once."""
    replacements: dict[Value, Value] = {}
    constants: dict[Hashable, Value] = {}
    computed: dict[Hashable, tuple[Value, ...]] = {}

    def resolve(value: Value) -> Value:
        if value.constant is None:
            return replacements.get(value, value)
        content = value.constant.tobytes() if value.constant.size == 1 else id(value.constant)
        return constants.setdefault((value.shape, value.dtype, content), value)

    nodes = []
    for node in graph.nodes:
        inputs = tuple(map(resolve, node.inputs))
        if isinstance(node.primitive, Alias):
            replacements.update(zip(node.outputs, inputs))
            continue
        key = (node.primitive, inputs, *node.params.items())
        if key in computed and not isinstance(node.primitive, Collective):
            replacements.update(zip(node.outputs, computed[key]))
            continue
        computed[key] = node.outputs
        params = node.params
        if node.subgraphs:
            params = {**params, "graphs": tuple(map(merge_duplicates, node.subgraphs))}
        nodes.append(Node(node.primitive, inputs, params, node.outputs, node.layer))
    return Graph(graph.inputs, tuple(nodes), tuple(map(resolve, graph.outputs)))


def remove_dead_nodes(graph: Graph) -> Graph:
    """Drop the nodes that no output depends on, unless they can raise."""
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.has_effect:
            kept.append(_trim(node, needed) if isinstance(node.primitive, Control) else node)
            needed.update(node.inputs)
    return dataclasses.replace(graph, nodes=tuple(reversed(kept)))


def _trim(node: Node, needed: set[Value]) -> Node:
    """Drop the unread outputs of a branch or loop, and the work that only they needed."""
    carried = node.params.get("carried", 0)
    keep = [i for i, value in enumerate(node.outputs) if i < carried or value in needed]
    graphs = tuple(
        remove_dead_nodes(dataclasses.replace(g, outputs=tuple(g.outputs[i] for i in keep)))
        for g in node.subgraphs
    )
    outputs = tuple(node.outputs[i] for i in keep)
    return node._replace(params={**node.params, "graphs": graphs}, outputs=outputs)
