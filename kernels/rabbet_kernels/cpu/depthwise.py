"""Launches of the kernels that depthwise.h describes, and the choice of when to use which."""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rabbet_kernels.common.expansion import (
    ceil_div,
    combine_partials,
    contiguous,
    is_depthwise,
    summed_wide,
    widened,
)
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu.convolution import Phase, phases
from rabbet_kernels.cpu.launch import Partition, divide_evenly, divide_work
from rabbet_kernels.cpu.library import C_FLOATS, Library
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import HALVES, ITEMSIZE, LONG_SUM, compute_dtype
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Step
from rabbet_kernels.ir.window import Window, in_three_dimensions, tap_count

_MAX_TAPS = 30_000  # Their offsets are listed in a thread's scratch.
_MAX_PARTIAL_SUMS = 32
_STRETCH_GRANULE = 24  # In pixels: whole strips, and whole tiles of depthwise.c.
_PRODUCTS_PER_ELEMENT = 4  # That take as long as one element of a plain pass over memory.


class Direction(enum.IntEnum):
    FORWARD, BACKWARD, TO_WEIGHTS = range(3)


class DepthwiseSpan(NamedTuple):
    pixels: int
    sources: int
    size: int
    stride: int
    dilation: int
    low: int


class DepthwiseRun(NamedTuple):
    """Pixels of a row that have the same taps."""

    pixels: int
    taps: int
    # The offsets of the first pixel, and of its first source and weight.
    pixel: int
    source: int
    weight: int


class DepthwiseArgs(Struct):
    rows: int
    rows_per_task: int
    stretches: Partition  # Of a row. With several, a task has one row.
    channels: int
    direction: int  # A `Direction`.
    long_sum: int  # The additions after which a gradient's sums are set aside.
    depth: DepthwiseSpan
    height: DepthwiseSpan
    width: DepthwiseSpan
    runs: Sequence[DepthwiseRun]
    # Strides within any run.
    pixel_step: int
    source_per_pixel: int
    weight_step: int
    source_per_tap: int


_CONSTANTS = {"MAX_TAPS": _MAX_TAPS, **{each.name: each.value for each in Direction}}
# By width and stride. Each is compiled apart, since a model needs only one or two.
_STRIPS = {(w, s): f"depthwise_{w}_{s}" for w, s in ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1))}
_LIBRARIES = {
    name: Library((f"{name}.c",), {name: DepthwiseArgs}, _CONSTANTS, dtypes)
    for names, dtypes in ((["depthwise"], C_FLOATS), (_STRIPS.values(), (*C_FLOATS, *HALVES)))
    for name in names
}


def suits(call: Call) -> bool:
    return is_depthwise(call) and tap_count(call.params["window"]) <= _MAX_TAPS


def _kernel_for(target: Target, pixels: View, window: Window) -> str:
    span, pixel_bytes = window[-1], pixels.shape[-1] * ITEMSIZE[compute_dtype(pixels.dtype)]
    has_strips = pixel_bytes >= target.vector_bytes and span.dilation == 1 and span.low < span.size
    return _STRIPS.get((span.size, span.stride), "depthwise") if has_strips else "depthwise"


def _runs(phase: Phase, channels: int) -> Iterator[DepthwiseRun]:
    pixels, taps, span = phase
    reached = [outputs for tap in range(span.size) if (outputs := span.outputs_reached(tap))]
    cuts = {0, span.output, *(r.start for r in reached), *(r.stop for r in reached)}
    for start, stop in itertools.pairwise(sorted(cuts)):
        inside = span.taps_inside(start)
        source, tap = span.position(start, inside.start), taps.start + inside.start * taps.step
        yield DepthwiseRun(
            pixels=stop - start,
            taps=len(inside),
            pixel=pixels[start] * channels,
            source=source * channels,
            weight=tap * channels,
        )


def _pixel_work(pixels: View, window: Window) -> int:
    return pixels.shape[-1] * max(tap_count(window), _PRODUCTS_PER_ELEMENT) // _PRODUCTS_PER_ELEMENT


def _stretches(pixels: View, window: Window, may_cut: bool) -> Partition:
    """A sequence is one row, which may be work enough for several threads."""
    length = pixels.shape[-2]
    if not may_cut or len(window) > 1:
        return Partition(length, 1)
    count = divide_work(length, _pixel_work(pixels, window)).pieces
    return divide_evenly(length, count, _STRETCH_GRANULE)


def _arguments(
    pixels: View, window: Window, rows_per_task: int, direction: Direction
) -> DepthwiseArgs:
    is_backward = direction is Direction.BACKWARD
    spans, channels = in_three_dimensions(window), pixels.shape[-1]
    depth, height, width = (
        DepthwiseSpan(
            pixels=span.input if is_backward else span.output,
            sources=span.output if is_backward else span.input,
            size=span.size,
            stride=span.stride,
            dilation=span.dilation,
            low=span.low,
        )
        for span in spans
    )
    last = spans[-1]
    found = phases(last) if is_backward else [Phase(range(last.output), range(last.size), last)]
    steps = [(p.pixels.step, p.span.stride, p.taps.step, p.span.dilation) for p in found]
    pixel_step, source_per_pixel, weight_step, source_per_tap = max(steps, default=(0, 0, 0, 0))
    return DepthwiseArgs(
        rows=math.prod(pixels.shape[:-2]),
        rows_per_task=rows_per_task,
        stretches=_stretches(pixels, window, direction is Direction.FORWARD and rows_per_task == 1),
        channels=channels,
        direction=direction.value,
        long_sum=LONG_SUM,
        depth=depth,
        height=height,
        width=width,
        runs=[run for phase in found for run in _runs(phase, channels)],
        pixel_step=pixel_step * channels,
        source_per_pixel=source_per_pixel * channels,
        weight_step=weight_step * channels,
        source_per_tap=source_per_tap * channels,
    )


def _divide_rows(pixels: View, window: Window) -> Partition:
    return divide_work(math.prod(pixels.shape[:-2]), pixels.shape[-2] * _pixel_work(pixels, window))


def _to_pixels(target: Target, call: Call, direction: Direction) -> list[Step]:
    steps: list[Step] = []
    (x, kernel), (out,), window = call.reads, call.writes, call.params["window"]
    if out.dtype not in _LIBRARIES[name := _kernel_for(target, out, window)].dtypes:
        return widened(call, "float32")
    reads = *contiguous([x], steps), *contiguous([kernel], steps, compute_dtype(kernel.dtype))
    chunk, tasks = _divide_rows(out, window)
    args = _arguments(out, window, chunk, direction)
    tasks *= args.stretches.pieces
    launch = _LIBRARIES[name].launch(
        target, name, out.dtype, reads, (out,), args, tasks, result_columns=out.shape[-1]
    )
    return [*steps, launch]


def conv(target: Target, call: Call) -> list[Step]:
    return _to_pixels(target, call, Direction.FORWARD)


def conv_input_grad(target: Target, call: Call) -> list[Step]:
    return _to_pixels(target, call, Direction.BACKWARD)


def conv_kernel_grad(target: Target, call: Call) -> list[Step]:
    steps: list[Step] = []
    (dk,), window = call.writes, call.params["window"]
    if dk.dtype not in _LIBRARIES[name := _kernel_for(target, call.reads[1], window)].dtypes:
        return widened(call, "float32")
    x, grad = contiguous(call.reads, steps)
    worth_adding = ceil_div(grad.size, 2 * dk.size)  # Partial sums stay smaller than the data.
    most = min(_divide_rows(grad, window).pieces, worth_adding, _MAX_PARTIAL_SUMS)
    chunk, tasks = divide_evenly(math.prod(grad.shape[:-2]), most)
    partials = View.fresh((2 * tasks, *dk.shape), compute_dtype(dk.dtype))
    args = _arguments(grad, window, chunk, Direction.TO_WEIGHTS)
    launch = _LIBRARIES[name].launch(target, name, dk.dtype, (x, grad), (partials,), args, tasks)
    return [*steps, launch, *summed_wide(dk, lambda total: [combine_partials(partials, total)])]


PASSES = {"conv": conv, "conv_input_grad": conv_input_grad, "conv_kernel_grad": conv_kernel_grad}
