"""Launches of depthwise.c, and the choice of when to use it."""

import itertools
import math
from collections.abc import Iterator

from rabbet_kernels.common.expansion import ceil_div, combine_partials, contiguous, is_depthwise
from rabbet_kernels.cpu.contraction import Contractor
from rabbet_kernels.cpu.convolution import Phase, phases
from rabbet_kernels.cpu.launch import Launch, divide_work, even_blocks, library_kernel
from rabbet_kernels.ir.dtypes import LONG_SUM
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Step
from rabbet_kernels.ir.window import Window, in_three_dimensions, tap_count

_MAX_TAPS = 30_000  # Their offsets are listed in a thread's scratch.
_MAX_PARTIAL_SUMS = 32
_PRODUCTS_PER_ELEMENT = 4  # That take as long as one element of a plain pass over memory.


def suits(call: Call) -> bool:
    return is_depthwise(call) and tap_count(call.params["window"]) <= _MAX_TAPS


def _runs(phase: Phase) -> Iterator[tuple[int, int, int, int, int]]:
    """The pixels with the same taps: the first, how many, its first source and tap, how many."""
    pixels, taps, span = phase
    reached = [outputs for tap in range(span.size) if (outputs := span.outputs_reached(tap))]
    cuts = {0, span.output, *(r.start for r in reached), *(r.stop for r in reached)}
    for start, stop in itertools.pairwise(sorted(cuts)):
        inside = span.taps_inside(start)
        source, tap = span.position(start, inside.start), taps.start + inside.start * taps.step
        yield pixels[start], stop - start, source, tap, len(inside)


def _layout(window: Window, channels: int, is_backward: bool) -> list[int]:
    """The `Layout` of depthwise.c, from `channels` on."""
    words, spans = [channels, int(is_backward)], in_three_dimensions(window)
    for s in spans:
        pixels, sources = (s.input, s.output) if is_backward else (s.output, s.input)
        words += [pixels, sources, s.size, s.stride, s.dilation, s.low]
    width = spans[-1]
    found = phases(width) if is_backward else [Phase(range(width.output), range(width.size), width)]
    steps = [(p.pixels.step, p.span.stride, p.taps.step, p.span.dilation) for p in found]
    runs = [run for phase in found for run in _runs(phase)]
    words += [*(step * channels for step in max(steps, default=[0] * 4)), len(runs)]
    for pixel, count, source, tap, taps in runs:
        words += [pixel * channels, count, source * channels, tap * channels, taps]
    return words


def _divided(pixels: View, window: Window) -> tuple[int, int, int]:
    """The rows of `pixels`, those of a task, and the number of tasks."""
    rows, length = math.prod(pixels.shape[:-2]), math.prod(pixels.shape[-2:])
    products = length * tap_count(window)
    return rows, *divide_work(rows, max(products // _PRODUCTS_PER_ELEMENT, length))


def _launch(name: str, reads: tuple[View, ...], out: View, args: list[int], tasks: int) -> Launch:
    kernel = library_kernel("depthwise.c", name, out.dtype, MAX_TAPS=_MAX_TAPS, LONG_SUM=LONG_SUM)
    return Launch(reads, (out,), kernel, args, tasks)


def _to_pixels(call: Call, is_backward: bool) -> list[Step]:
    steps: list[Step] = []
    reads, (out,), window = contiguous(call.reads, steps), call.writes, call.params["window"]
    rows, chunk, tasks = _divided(out, window)
    args = [rows, chunk, *_layout(window, out.shape[-1], is_backward)]
    return [*steps, _launch("depthwise", reads, out, args, tasks)]


def conv(_contractor: Contractor, call: Call) -> list[Step]:
    return _to_pixels(call, is_backward=False)


def conv_input_grad(_contractor: Contractor, call: Call) -> list[Step]:
    return _to_pixels(call, is_backward=True)


def conv_kernel_grad(_contractor: Contractor, call: Call) -> list[Step]:
    steps: list[Step] = []
    reads, (dk,), window = contiguous(call.reads, steps), call.writes, call.params["window"]
    rows, _, tasks = _divided(reads[1], window)
    worth_adding = ceil_div(reads[1].size, 2 * dk.size)  # Partial sums stay smaller than the data.
    chunk, tasks = even_blocks(rows, min(tasks, worth_adding, _MAX_PARTIAL_SUMS))
    partials = View.fresh((2 * tasks, *dk.shape), dk.dtype)
    args = [rows, chunk, *_layout(window, dk.shape[-1], is_backward=False)]
    launch = _launch("depthwise_kernel_grad", reads, partials, args, tasks)
    return [*steps, launch, combine_partials(partials, dk)]
