"""Convolution and both its gradients, as products of overlapping views."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rabbet_kernels.common.expansion import by_group, contiguous
from rabbet_kernels.common.product import Product
from rabbet_kernels.cpu.multiply import multiply
from rabbet_kernels.cpu.target import LINE_FLOATS, Target
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Step
from rabbet_kernels.ir.window import Span, Window


def _pad(x: View, pads: Sequence[tuple[int, int]], steps: list[Step]) -> View:
    """`x` inside a border of zeros. The view keeps the origin of `x`, and may be read beyond it."""
    if not any(low or high for low, high in pads):
        return x
    sizes = [low + size + high for size, (low, high) in zip(x.shape[1:], pads)]
    inside = View.fresh((x.shape[0], *sizes, x.shape[-1]), x.dtype)
    for axis, (low, high) in enumerate(pads, start=1):
        for start, size in ((0, low), (low + x.shape[axis], high)):
            steps.append(Loop.fill(inside.narrow(axis, start, size), 0))
        inside = inside.narrow(axis, low, x.shape[axis])
    steps.append(Loop.copy(x, inside))
    return inside


def patches_of(x: View, window: Window, groups: int, steps: list[Step]) -> View:
    """Every window of `x`, as (groups, batch, *outputs, *taps, channels)."""
    x = _pad(x, [(span.low, span.high) for span in window], steps)
    spans = list(zip(window, x.strides[1:]))
    patches = x.restride(
        (x.shape[0], *(s.output for s in window), *(s.size for s in window), x.shape[-1]),
        (
            x.strides[0],
            *(span.stride * stride for span, stride in spans),
            *(span.dilation * stride for span, stride in spans),
            x.strides[-1],
        ),
        shift=-sum(span.low * stride for span, stride in spans),
    )
    return by_group(patches, groups)


def _in_long_runs(x: View, steps: list[Step]) -> View:
    """Halves of few channels, such as a picture's, are widened once, and not for each window."""
    is_short = x.dtype in HALVES and x.shape[-1] < LINE_FLOATS // 2
    return contiguous([x], steps, "float32")[0] if is_short else x


def conv(target: Target, call: Call) -> list[Step]:
    (x, kernel), (y,) = call.reads, call.writes
    window, groups = call.params["window"], call.params["groups"]
    steps: list[Step] = []
    a = patches_of(_in_long_runs(x, steps), window, groups, steps)
    b, c = by_group(kernel, groups), by_group(y, groups)
    return steps + multiply(target, Product(a, b, c, 1, pack_b_ahead=1 in call.invariant))


def conv_kernel_grad(target: Target, call: Call) -> list[Step]:
    (x, grad), (dk,) = call.reads, call.writes
    window, groups = call.params["window"], call.params["groups"]
    steps: list[Step] = []
    patches, first_tap = patches_of(_in_long_runs(x, steps), window, groups, steps), len(window) + 2
    a = patches.transpose((0, *range(first_tap, len(patches.shape)), *range(1, first_tap)))
    b, c = by_group(grad, groups), by_group(dk, groups)
    return steps + multiply(target, Product(a, b, c, batch_rank=1))


class Phase(NamedTuple):
    """Inputs a stride apart, which the same taps reach. Over them the gradient is a convolution
    of stride 1, so nothing is multiplied by the zeros between strides."""

    pixels: range
    taps: range
    span: Span  # Where those taps lie on the output's gradient.


def phases(span: Span) -> list[Phase]:
    common = math.gcd(span.stride, span.dilation)
    found = []
    for start in range(min(span.stride, span.input)):
        reach = start + span.low
        taps = [k for k in range(span.size) if (reach - k * span.dilation) % span.stride == 0]
        if taps:
            inputs = range(start, span.input, span.stride)
            first, last = ((reach - k * span.dilation) // span.stride for k in (taps[-1], taps[0]))
            high = max(0, last + len(inputs) - span.output)
            over = Span(
                span.output, len(inputs), len(taps), 1, span.dilation // common, -first, high
            )
            found.append(Phase(inputs, range(taps[-1], -1, -span.stride // common), over))
    return found


def conv_input_grad(target: Target, call: Call) -> list[Step]:
    (dx,), window, groups = call.writes, call.params["window"], call.params["groups"]
    steps: list[Step] = []
    per_axis = [phases(span) for span in window]
    if any(len(found) < min(s.stride, s.input) for found, s in zip(per_axis, window)):
        steps.append(Loop.fill(dx, 0))  # No tap reaches some of the inputs.
    pads = [
        (max([0, *(p.span.low for p in found)]), max([0, *(p.span.high for p in found)]))
        for found in per_axis
    ]
    grad, kernel = _pad(call.reads[0], pads, steps), call.reads[1]
    swapped = (0, *range(1, len(window) + 1), len(window) + 2, len(window) + 1)
    for chosen in itertools.product(*per_axis):
        shift = -sum(p.span.low * stride for p, stride in zip(chosen, grad.strides[1:]))
        unpadded = tuple(p.span._replace(low=0, high=0) for p in chosen)
        a = patches_of(grad.restride(grad.shape, grad.strides, shift), unpadded, groups, steps)
        taps = kernel.slice([*(p.taps for p in chosen), *map(range, kernel.shape[-2:])])
        inputs = dx.slice([range(dx.shape[0]), *(p.pixels for p in chosen), range(dx.shape[-1])])
        b, c = by_group(taps, groups).transpose(swapped), by_group(inputs, groups)
        steps += multiply(target, Product(a, b, c, 1, pack_b_ahead=1 in call.invariant))
    return steps


PASSES = {"conv": conv, "conv_input_grad": conv_input_grad, "conv_kernel_grad": conv_kernel_grad}
