"""Convolution and both its gradients, as products of the windows that borders.py lays out."""

import itertools
import math
from typing import NamedTuple

from rabbet_kernels.common.expansion import by_group, contiguous
from rabbet_kernels.common.product import Product
from rabbet_kernels.cpu.borders import Border, bordered, borders_of
from rabbet_kernels.cpu.multiply import multiply
from rabbet_kernels.cpu.target import LINE_FLOATS, Target
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Step
from rabbet_kernels.ir.window import Span


def _in_long_runs(x: View, steps: list[Step]) -> View:
    """Halves of few channels, such as a picture's, are widened once, and not for each window.
    The kernels for halves would also take a line of one channel for a run, which a seam breaks."""
    is_short = x.dtype in HALVES and x.shape[-1] < LINE_FLOATS // 2
    return contiguous([x], steps, "float32")[0] if is_short else x


def conv(target: Target, call: Call) -> list[Step]:
    (x, kernel), (y,) = call.reads, call.writes
    window, groups = call.params["window"], call.params["groups"]
    steps: list[Step] = []
    a, pieces = bordered(_in_long_runs(x, steps), borders_of(window), steps).windows(window, groups)
    b, c = by_group(kernel, groups), by_group(y, groups)
    return steps + multiply(target, Product(a, b, c, 1, 1 in call.invariant, row_pieces=pieces))


def conv_kernel_grad(target: Target, call: Call) -> list[Step]:
    (x, grad), (dk,) = call.reads, call.writes
    window, groups = call.params["window"], call.params["groups"]
    steps: list[Step] = []
    a, pieces = bordered(_in_long_runs(x, steps), borders_of(window), steps).windows(window, groups)
    first_tap = len(window) + 2
    a = a.transpose((0, *range(first_tap, len(a.shape)), *range(1, first_tap)))
    b, c = by_group(grad, groups), by_group(dk, groups)
    return steps + multiply(target, Product(a, b, c, batch_rank=1, depth_pieces=pieces))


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
    borders = [Border.around([phase.span for phase in found]) for found in per_axis]
    grad, kernel = bordered(_in_long_runs(call.reads[0], steps), borders, steps), call.reads[1]
    swapped = (0, *range(1, len(window) + 1), len(window) + 2, len(window) + 1)
    for chosen in itertools.product(*per_axis):
        a, pieces = grad.windows(tuple(phase.span for phase in chosen), groups)
        taps = kernel.slice([*(p.taps for p in chosen), *map(range, kernel.shape[-2:])])
        inputs = dx.slice([range(dx.shape[0]), *(p.pixels for p in chosen), range(dx.shape[-1])])
        b, c = by_group(taps, groups).transpose(swapped), by_group(inputs, groups)
        steps += multiply(target, Product(a, b, c, 1, 1 in call.invariant, row_pieces=pieces))
    return steps


PASSES = {"conv": conv, "conv_input_grad": conv_input_grad, "conv_kernel_grad": conv_kernel_grad}
