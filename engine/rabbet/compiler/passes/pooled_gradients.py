"""Moves work on the gradient of max pooling's input to that of its output, which is smaller.

The gradient goes to one cell of each window, and that cell's value is the window's maximum. So a
ReLU's mask can be taken from the maxima, and a bias's gradient is the sum of theirs.
"""

from collections.abc import Sequence

from rabbet.compiler.rewriting import Rewriter, rewrite
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import PRIMITIVES, Elementwise
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor
from rabbet.ops.elementwise import where

_UNPOOL = PRIMITIVES["max_pool_grad"]
_MAX_DEPTH = 3  # Of a mask's formula.


def _at_maxima(rewriter: Rewriter, value: Value, unpool: Node, depth: int = 0) -> Tensor | None:
    """`value` at each window's maximum, if it is an element-wise function of the pooled array."""
    _, cells, maxima = unpool.inputs
    if value is cells:
        return rewriter.tensor(maxima)
    if not value.shape:
        return rewriter.tensor(value)
    node = rewriter.producer(value)
    if node is None or not isinstance(node.primitive, Elementwise) or depth == _MAX_DEPTH:
        return None
    found = [_at_maxima(rewriter, x, unpool, depth + 1) for x in node.inputs]
    operands = [x for x in found if x is not None]
    return rewriter.apply(node, operands)[0] if len(operands) == len(found) else None


def _mask_first(rewriter: Rewriter, node: Node) -> Sequence[Tensor] | None:
    condition, kept, other = node.inputs
    is_zero = other.constant is not None and not other.shape and not other.constant.any()
    if not is_zero or not (unpool := rewriter.sole_producer(kept, _UNPOOL)):
        return None
    if (mask := _at_maxima(rewriter, condition, unpool)) is None:
        return None
    grad, *rest = rewriter.inputs(unpool)
    return rewriter.apply(unpool, [where(mask, grad, 0), *rest])


def _sum_first(rewriter: Rewriter, node: Node) -> Sequence[Tensor] | None:
    (x,) = node.inputs
    unpool = rewriter.producer(x, _UNPOOL)
    if not unpool or not set(node.params["axes"]).issuperset(range(1, len(x.shape) - 1)):
        return None
    return rewriter.apply(node, rewriter.inputs(unpool)[:1])


def unpool_last(graph: Graph) -> Graph:
    if _UNPOOL not in graph.primitives:
        return graph
    return rewrite(graph, {PRIMITIVES["where"]: _mask_first, PRIMITIVES["reduce_sum"]: _sum_first})
