"""Skips the zeros in a convolution's gradients, where a maximum comes after it, as in pooling.

A maximum sends its gradient to one of its cells, and a ReLU lets only some of those through. The
pattern is only a hint. Each run checks that skipping pays and is exact, or else multiplies all.
"""

import math
from collections.abc import Sequence

from rabbet.compiler.rewriting import Rewriter, rewrite
from rabbet.core.graph import Graph, Node, Value
from rabbet.core.primitive import PRIMITIVES
from rabbet.core.tensors import Tensor
from rabbet.nn.convolution import (
    conv_input_grad,
    conv_kernel_grad,
    sparse_conv_input_grad,
    sparse_conv_kernel_grad,
)
from rabbet.ops import reductions
from rabbet.ops.elementwise import isfinite
from rabbet.transforms.control.branches import cond
from rabbet_kernels.common.device import Device
from rabbet_kernels.common.expansion import ceil_div
from rabbet_kernels.ir.window import PATCH_FILTERS, tap_count

# Costs, in elements of a gradient that is multiplied whole: of a nonzero that is picked out, and of
# looking at a pixel's filters, a patch at a time.
_NONZERO_COST, _LOOK_COST = 3.5, 14
_ALWAYS_PAYS = 16  # With one nonzero in so many, most looks find nothing, and cost less.
_MIN_CELLS = 4  # Of a maximum.
_MIN_DEPTH = 64  # The products that each zero must save, to repay finding it.
_MIN_PRODUCTS = 1 << 24
_MAX_DISTANCE = 6  # In ops.
# The sparse form of each, and the position of the gradient among its inputs.
_FORMS = {
    conv_input_grad: (sparse_conv_input_grad, 0),
    conv_kernel_grad: (sparse_conv_kernel_grad, 1),
}
_KEEPING_ZEROS = ("where", "multiply", "divide", "cast", "transpose", "reshape")


def _maxima_behind(rewriter: Rewriter, grad: Value, distance: int = 0) -> int:
    """How many of a gradient's elements come from maxima, with zeros in the rest. Or else all."""
    node, size = rewriter.producer(grad), math.prod(grad.shape)
    if node is None or distance > _MAX_DISTANCE:
        return size
    if node.primitive is PRIMITIVES["max_pool_grad"]:
        return math.prod(node.inputs[0].shape)
    if node.primitive is PRIMITIVES["equal"]:  # Of each cell and the maximum.
        return maxima if (maxima := math.prod(node.inputs[1].shape)) > 1 else size
    sources = node.inputs if node.primitive.name in _KEEPING_ZEROS else ()
    alike = [x for x in sources if math.prod(x.shape) == size]
    return min((_maxima_behind(rewriter, x, distance + 1) for x in alike), default=size)


def _most_nonzeros(size: int, filters: int) -> int:
    """With more, skipping is slower."""
    looks = size // filters * ceil_div(filters, PATCH_FILTERS)
    return max(int((size - _LOOK_COST * looks) / _NONZERO_COST), size // _ALWAYS_PAYS)


def skip_zero_gradients(graph: Graph, device: Device) -> Graph:
    def rule(rewriter: Rewriter, node: Node) -> Sequence[Tensor] | None:
        sparse, position = _FORMS[node.primitive]
        grad, shapes = node.inputs[position], [x.shape for x in node.inputs]
        channels = (node.inputs[0] if position else node.outputs[0]).shape[-1]
        depth, size = tap_count(node.params["window"]) * channels, math.prod(grad.shape)
        if not (
            node.params["groups"] == 1
            and depth >= _MIN_DEPTH
            and depth * size >= _MIN_PRODUCTS
            and device.has_kernel(sparse.name, grad.dtype, shapes)
        ):
            return None
        maxima, most = _maxima_behind(rewriter, grad), _most_nonzeros(size, grad.shape[-1])
        if maxima * _MIN_CELLS > size or maxima // 2 > most:  # A ReLU may halve them.
            return None
        inputs = rewriter.inputs(node)
        # Ties share a gradient out, and zero times infinity is not zero.
        is_sparse = reductions.sum(inputs[position] != 0) <= most
        may_skip = is_sparse & reductions.all(isfinite(inputs[1 - position]))
        return [
            cond(
                may_skip,
                lambda: sparse(*inputs, **node.params),
                lambda: node.primitive(*inputs, **node.params),
            )
        ]

    return rewrite(graph, dict.fromkeys(_FORMS, rule))
