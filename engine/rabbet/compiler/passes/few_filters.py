"""Swaps the input and the output in the gradient of a few filters, such as a decoder's last.

A CPU lays its vectors along the filters, which would leave them mostly idle. With the window
sliding the other way, over the output's gradient, they lie along the channels.
"""

import math
from collections.abc import Sequence

from rabbet.compiler.rewriting import Rewriter, rewrite
from rabbet.core.graph import Graph, Node
from rabbet.core.tensors import Tensor
from rabbet.nn.convolution import conv_kernel_grad
from rabbet.ops import reductions
from rabbet.ops.elementwise import isfinite
from rabbet.ops.shapes import flip, swapaxes
from rabbet.transforms.control.branches import cond
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.window import Span, tap_count

_MIN_CHANNELS = 8
_COST_IN_FILTERS = 12  # The usual way takes about as long for fewer.
_MIN_TERMS = 1 << 16  # For each filter. Fewer do not repay the check.


def _turned(span: Span) -> Span:
    reach = (span.size - 1) * span.dilation
    low, high = reach - span.low, reach - span.high
    return Span(span.output, span.input, span.size, 1, span.dilation, low, high)


def _swap(rewriter: Rewriter, node: Node) -> Sequence[Tensor] | None:
    (*inputs, channels), (*outputs, filters) = (x.shape for x in node.inputs)
    window = node.params["window"]
    if not (
        node.params["groups"] == 1
        and channels >= max(2 * filters, _MIN_CHANNELS)
        and all(span.stride == 1 for span in window)
        and filters * math.prod(inputs) <= _COST_IN_FILTERS * math.prod(outputs)
        and math.prod(outputs) * tap_count(window) * channels >= _MIN_TERMS
    ):
        return None
    turned = tuple(map(_turned, window))
    if any(span.low < 0 or span.high < 0 for span in turned):
        return None
    x, grad = rewriter.inputs(node)
    (swapped,) = rewriter.apply(node, [grad, x], window=turned)
    # Past the border it multiplies by zero, so an infinite input spoils taps that never read it.
    return [
        cond(
            reductions.all(isfinite(swapped)),
            lambda: swapaxes(flip(swapped, range(len(window))), -1, -2),
            lambda: node.apply([x, grad])[0],
        )
    ]


def swap_for_few_filters(graph: Graph, device: Device) -> Graph:
    return graph if device.waits_at_branches else rewrite(graph, {conv_kernel_grad: _swap})
