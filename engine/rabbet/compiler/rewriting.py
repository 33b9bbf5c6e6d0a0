"""The one way to rewrite a graph.

A rule is given a node, and may look back through its inputs for a pattern. If that matches, it
computes the node's outputs anew with ordinary ops, and what only the old ones needed is dropped.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rabbet.core.context import context
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Primitive
from rabbet.core.simplify import simplify
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Trace, tracing


class Rewriter:
    """The graph so far, with the replacements that rules have made in it."""

    def __init__(self, graph: Graph, trace: Trace) -> None:
        self._graph, self._trace = graph, trace
        self._replacements: dict[Value, Value] = {}

    def tensor(self, value: Value) -> Tensor:
        return self._trace.tensor_for(self._replacements.get(value, value))

    def inputs(self, node: Node) -> list[Tensor]:
        return list(map(self.tensor, node.inputs))

    def producer(self, value: Value, *primitives: Primitive) -> Node | None:
        """The node that computes `value`, if it applies one of `primitives`, or none are given."""
        node = self._trace.producer(self._replacements.get(value, value))
        return node if node and (not primitives or node.primitive in primitives) else None

    def sole_producer(self, value: Value, *primitives: Primitive) -> Node | None:
        """The same, if `value` is read just once, so that replacing its reader saves the node."""
        node = self.producer(value, *primitives)
        return node if node and self._reads[self._replacements.get(value, value)] == 1 else None

    def apply(self, node: Node, inputs: Sequence[Tensor], **changed: Any) -> Sequence[Tensor]:
        """`node` again, under its own layer, with other inputs and maybe other params."""
        with context.using(layer=node.layer):
            return node.primitive.bind(inputs, {**node.params, **changed})

    @functools.cached_property
    def _reads(self) -> collections.Counter[Value]:
        """How often each value is read. Nodes that a replacement has left dead still count."""
        inputs = (x for node in self._graph.nodes for x in node.inputs)
        return collections.Counter([*inputs, *self._graph.outputs])

    def _current(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self._replacements.get(value, value) for value in values)

    def _visit(self, node: Node, rule: Rule | None) -> None:
        if self._replacements:
            node = node._replace(inputs=self._current(node.inputs))
        nodes, outputs = self._trace.nodes, None
        start = len(nodes)
        if rule:
            with context.using(layer=node.layer):
                outputs = rule(self, node)
        if outputs is None:
            nodes.append(node)
            return
        self._reads.update(x for new in nodes[start:] for x in new.inputs)
        for old, new in zip(node.outputs, map(self._trace.value_of, outputs), strict=True):
            assert (old.shape, old.dtype) == (new.shape, new.dtype), f"{node.primitive} changed"
            self._replacements[old] = new
            self._reads[new] += self._reads[old]


# Returns what replaces the node's outputs, or None to keep it.
Rule = Callable[[Rewriter, Node], Sequence[Tensor] | None]
# Returns what replaces some of the graph's outputs, by position. It runs after all nodes.
OutputRule = Callable[[Rewriter], Mapping[int, Tensor]]


def rewrite(
    graph: Graph, rules: Mapping[Primitive, Rule], output_rule: OutputRule | None = None
) -> Graph:
    """Try each node's rule, in order and in sub-graphs too. If none applies, this is `graph`."""
    if output_rule is None and graph.primitives.isdisjoint(rules):
        return graph
    is_changed = False
    with tracing() as trace:
        rewriter = Rewriter(graph, trace)
        for node in graph.nodes:
            if node.subgraphs:
                graphs = tuple(rewrite(inner, rules) for inner in node.subgraphs)
                is_changed |= graphs != node.subgraphs
                node = node._replace(params={**node.params, "graphs": graphs})
            rewriter._visit(node, rules.get(node.primitive))
        replaced = output_rule(rewriter) if output_rule else {}
    if not (is_changed or replaced or rewriter._replacements):
        return graph
    outputs = list(rewriter._current(graph.outputs))
    for position, tensor in replaced.items():
        outputs[position] = trace.value_of(tensor)
    return simplify(Graph(graph.inputs, tuple(trace.nodes), tuple(outputs)))
