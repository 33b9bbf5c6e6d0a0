"""Moves max pooling ahead of the bias and the activation before it, which then have less to do.

That is exact, since they never change the order of two numbers. A training step is left as it is,
because its gradient reads the values in between.
"""

from collections.abc import Sequence

from rabbet.compiler.rewriting import Rewriter, rewrite
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Elementwise
from rabbet.core.tensors import Tensor
from rabbet.nn.convolution import conv_primitive
from rabbet.nn.pooling import max_pool_primitive
from rabbet_kernels.ir.dtypes import FLOATS
from rabbet_kernels.ir.window import Span


def _keeps_order(node: Node) -> bool:
    if not (isinstance(node.primitive, Elementwise) and node.primitive.is_monotonic):
        return False
    (x, *others), (y,) = node.inputs, node.outputs
    across_cells = {size for other in others for size in other.shape[1 - len(y.shape) : -1]}
    return x.shape == y.shape and y.dtype in FLOATS and across_cells <= {1}


def _cells_read(span: Span) -> int:
    return min(span.position(span.output - 1, span.size - 1) + 1, span.input)


def _move_pool(rewriter: Rewriter, pool: Node) -> Sequence[Tensor] | None:
    if not all(pool.outputs[0].shape):
        return None
    (value,), window = pool.inputs, pool.params["window"]
    passed: list[Node] = []
    while (node := rewriter.sole_producer(value)) and _keeps_order(node):
        passed.append(node)
        value = node.inputs[0]

    x, sizes = rewriter.tensor(value), tuple(map(_cells_read, window))
    if sizes != x.shape[1:-1] and (conv := rewriter.sole_producer(value, conv_primitive)):
        # The convolution need not compute the last outputs, which no window reads.
        own = tuple(span._replace(output=n) for span, n in zip(conv.params["window"], sizes))
        (x,) = rewriter.apply(conv, rewriter.inputs(conv), window=own)
        window = tuple(span._replace(input=n) for span, n in zip(window, sizes))
    elif not passed:
        return None

    outputs = rewriter.apply(pool, [x], window=window)
    for node in reversed(passed):
        outputs = rewriter.apply(node, [*outputs, *rewriter.inputs(node)[1:]])
    return outputs


def pool_first(graph: Graph) -> Graph:
    return rewrite(graph, {max_pool_primitive: _move_pool})
