"""Moves max pooling ahead of the bias and the activation before it, which then have less to do.

That is exact, since they never change the order of two numbers. A training step is left as it is,
because its gradient reads the values in between.
"""

import collections

from rabbet.core.graph import Graph, Node, Value
from rabbet_kernels.ir.dtypes import FLOATS
from rabbet_kernels.ir.window import Span, Window

_ORDER_KEEPING = ("add", "subtract", "rectify", "maximum", "minimum")


def _keeps_order(node: Node) -> bool:
    if node.primitive.name not in _ORDER_KEEPING:
        return False
    (x, other), (y,) = node.inputs, node.outputs
    across_cells = other.shape[1 - len(y.shape) : -1]
    return x.shape == y.shape and y.dtype in FLOATS and set(across_cells) <= {1}


def _cells_read(span: Span) -> int:
    return min(span.position(span.output - 1, span.size - 1) + 1, span.input)


def _shortened(conv: Node, window: Window) -> tuple[Node, Window]:
    """The convolution without the last outputs that no window reads, and the window on those."""
    sizes, (y,) = list(map(_cells_read, window)), conv.outputs
    own = tuple(span._replace(output=n) for span, n in zip(conv.params["window"], sizes))
    shorter = Value((y.shape[0], *sizes, y.shape[-1]), y.dtype)
    return (
        conv._replace(params={**conv.params, "window": own}, outputs=(shorter,)),
        tuple(span._replace(input=n) for span, n in zip(window, sizes)),
    )


def pool_first(graph: Graph) -> Graph:
    pools = [n for n in graph.nodes if n.primitive.name == "max_pool" and all(n.outputs[0].shape)]
    if not pools:
        return graph
    readers = collections.Counter([*graph.outputs, *(x for n in graph.nodes for x in n.inputs)])
    sole_makers = {y: node for node in graph.nodes for y in node.outputs if readers[y] == 1}
    replacements: dict[tuple[Value, ...], list[Node]] = {}
    for pool in pools:
        (x,), (y,), window = pool.inputs, pool.outputs, pool.params["window"]
        after: list[Node] = []
        while (maker := sole_makers.get(x)) and _keeps_order(maker):
            pooled = Value(y.shape, y.dtype)
            after.insert(0, maker._replace(inputs=(pooled, maker.inputs[1]), outputs=(y,)))
            replacements[maker.outputs], x, y = [], maker.inputs[0], pooled
        if maker and maker.primitive.name == "conv":
            conv, window = _shortened(maker, window)
            replacements[maker.outputs], (x,) = [conv], conv.outputs
        moved = pool._replace(inputs=(x,), params={"window": window}, outputs=(y,))
        replacements[pool.outputs] = [moved, *after]
    nodes = (new for node in graph.nodes for new in replacements.get(node.outputs, [node]))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)
