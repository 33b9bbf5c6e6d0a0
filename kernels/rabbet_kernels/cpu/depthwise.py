"""Launches of depthwise.c, and the choice of when to use it."""

import itertools
import math
from collections.abc import Iterator

from rabbet_kernels.cpu.contraction import Contractor
from rabbet_kernels.cpu.convolution import Phase, phases
from rabbet_kernels.cpu.launch import Launch, divide_work, even_blocks, library_kernel
from rabbet_kernels.dtypes import LONG_SUM
from rabbet_kernels.expansion import by_group, ceil_div, combine_partials, contiguous
from rabbet_kernels.memory import View
from rabbet_kernels.plan import Call, Loop, Step
from rabbet_kernels.window import Window, in_three_dimensions

_MAX_TAPS = 30_000  # Their offsets are listed in a thread's scratch.
_MAX_MULTIPLIER = 6  # More filters to a channel fill enough of contraction.c's vectors.
_MAX_PARTIAL_SUMS = 32
_PRODUCTS_PER_ELEMENT = 4  # That take as long as one element of a plain pass over memory.


def suits(call: Call) -> bool:
    kernel = call.writes[0] if call.op == "conv_kernel_grad" else call.reads[1]
    (*size, channels, filters), groups = kernel.shape, call.params["groups"]
    is_depthwise = channels == 1 < groups and filters <= _MAX_MULTIPLIER * groups
    return is_depthwise and math.prod(size) <= _MAX_TAPS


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
    products = length * math.prod(span.size for span in window)
    return rows, *divide_work(rows, max(products // _PRODUCTS_PER_ELEMENT, length))


def _launch(name: str, reads: tuple[View, ...], out: View, args: list[int], tasks: int) -> Launch:
    kernel = library_kernel("depthwise.c", name, out.dtype, MAX_TAPS=_MAX_TAPS, LONG_SUM=LONG_SUM)
    return Launch(reads, (out,), kernel, args, tasks)


def _by_multiplier(wide: View, channels: int) -> View:
    """(..., channels * multiplier) as (multiplier, ..., channels)."""
    return by_group(wide, channels).transpose((-1, *range(1, len(wide.shape)), 0))


def _inputs(call: Call, steps: list[Step]) -> tuple[View, ...]:
    """The operands, with each channel of the input repeated for each of its filters."""
    x, other = call.reads
    if x.shape[-1] < other.shape[-1]:
        wide = View.fresh((*x.shape[:-1], other.shape[-1]), x.dtype)
        copies = _by_multiplier(wide, x.shape[-1])
        steps.append(Loop.copy(x.broadcast_to(copies.shape), copies))
        x = wide
    return contiguous((x, other), steps)


def conv(_contractor: Contractor, call: Call) -> list[Step]:
    steps: list[Step] = []
    reads, (y,), window = _inputs(call, steps), call.writes, call.params["window"]
    rows, chunk, tasks = _divided(y, window)
    args = [rows, chunk, *_layout(window, y.shape[-1], is_backward=False)]
    return [*steps, _launch("depthwise", reads, y, args, tasks)]


def conv_input_grad(_contractor: Contractor, call: Call) -> list[Step]:
    steps: list[Step] = []
    reads, (dx,), window = contiguous(call.reads, steps), call.writes, call.params["window"]
    filters, wide, after = reads[0].shape[-1], dx, list[Step]()
    if filters > dx.shape[-1]:
        wide = View.fresh((*dx.shape[:-1], filters), dx.dtype)
        after.append(combine_partials(_by_multiplier(wide, dx.shape[-1]), dx))
    rows, chunk, tasks = _divided(wide, window)
    args = [rows, chunk, *_layout(window, filters, is_backward=True)]
    return [*steps, _launch("depthwise", reads, wide, args, tasks), *after]


def conv_kernel_grad(_contractor: Contractor, call: Call) -> list[Step]:
    steps: list[Step] = []
    reads, (dk,), window = _inputs(call, steps), call.writes, call.params["window"]
    rows, _, tasks = _divided(reads[1], window)
    worth_adding = ceil_div(reads[1].size, 2 * dk.size)  # Partial sums stay smaller than the data.
    chunk, tasks = even_blocks(rows, min(tasks, worth_adding, _MAX_PARTIAL_SUMS))
    partials = View.fresh((2 * tasks, *dk.shape), dk.dtype)
    args = [rows, chunk, *_layout(window, dk.shape[-1], is_backward=False)]
    launch = _launch("depthwise_kernel_grad", reads, partials, args, tasks)
    return [*steps, launch, combine_partials(partials, dk)]
