"""Brings a convolution's operands into the form that cuDNN takes, and its result back."""

import math

from rabbet_kernels.cuda import cudnn
from rabbet_kernels.cuda.alignment import alignment
from rabbet_kernels.cuda.array import Gpu
from rabbet_kernels.cuda.vectors import VECTOR_BYTES
from rabbet_kernels.ir.dtypes import Shape
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Step, Trial
from rabbet_kernels.ir.window import Span, in_three_dimensions

FAST_PATH = "cudnn"
# Where a primitive has the input, the kernel and the output, among its operands and its result.
_POSITIONS = {"conv": (0, 1, 2), "conv_input_grad": (2, 1, 0), "conv_kernel_grad": (0, 2, 1)}


def _outputs(span: Span) -> int:
    """As cuDNN counts them."""
    extent = (span.size - 1) * span.dilation + 1
    return (span.low + span.input + span.high - extent) // span.stride + 1


def _as_cudnn_counts(span: Span) -> Span:
    """With even pads if those give as many outputs, and without an end that would give more."""
    if _outputs(even := span._replace(high=span.low)) == span.output:
        return even
    if _outputs(span) > span.output:
        return span._replace(input=max(span.position(span.output - 1, span.size - 1) + 1, 1))
    return span


def _with_even_pads(span: Span) -> Span:
    """What one pad has over the other becomes part of the input.

    cuDNN accepts uneven pads, but one of its engines for a kernel's gradient then gives wrong sums.
    """
    pad = min(span.low, span.high)
    return span._replace(input=span.input + abs(span.high - span.low), low=pad, high=pad)


def _with_axis(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    return view.restride((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))


def _copy(source: View, target: View, shifts: Shape) -> list[Step]:
    """Index i goes to i + shift along each axis, if there is room. The rest is zeros."""
    shared = [
        range(max(shift, 0), min(own + shift, size))
        for own, size, shift in zip(source.shape, target.shape, shifts)
    ]
    sources = [range(r.start - shift, r.stop - shift) for r, shift in zip(shared, shifts)]
    copy = Loop.copy(source.slice(sources), target.slice(shared))
    return [copy] if copy.shape == target.shape else [Loop.fill(target, 0), copy]


def convolve(call: Call, gpu: Gpu) -> list[Step] | None:
    """None if cuDNN is missing, or has no engine that will do."""
    if call.writes[0].dtype not in cudnn.DTYPES:
        return None
    # It gives the same outputs as the call's, but may have other pads and input sizes.
    window = tuple(_with_even_pads(_as_cudnn_counts(span)) for span in call.params["window"])
    x, kernel, y = ([*call.reads, *call.writes][i] for i in _POSITIONS[call.op])
    lows = tuple(old.low - new.low for old, new in zip(call.params["window"], window))
    if len(window) == 1:
        window, lows = in_three_dimensions(window)[1:], (0, *lows)
        x, kernel, y = _with_axis(x, 1), _with_axis(kernel, 0), _with_axis(y, 1)
    kernel = kernel.transpose((len(window) + 1, *range(len(window) + 1)))
    image, unmoved = (x.shape[0], *(s.input for s in window), x.shape[-1]), (0,) * len(x.shape)
    forms = (x, image, (0, *lows, 0)), (kernel, kernel.shape, unmoved), (y, y.shape, unmoved)

    before, after, views = list[Step](), list[Step](), list[View]()
    for view, shape, shifts in (forms[i] for i in _POSITIONS[call.op]):
        is_ready = view.is_contiguous and view.shape == shape and not any(shifts)
        views.append(view if is_ready else View.fresh(shape, view.dtype))
        if not is_ready and len(views) <= len(call.reads):
            before += _copy(view, views[-1], shifts)
        elif not is_ready:
            after += _copy(views[-1], view, tuple(-shift for shift in shifts))

    alignments = tuple(math.gcd(alignment(view), VECTOR_BYTES) for view in views)
    shapes, groups = tuple(view.shape for view in views), call.params["groups"]
    problem = cudnn.Problem(call.op, x.dtype, window, groups, shapes, alignments)
    with gpu.in_use() as driver:
        library = driver.handle(cudnn.start)
        engine = library and library.engine_for(problem)
    if not engine:
        return None
    *reads, result = views
    writes = result, View.fresh((engine.workspace_bytes,), "uint8")
    step = cudnn.Convolution(tuple(reads), writes, engine, trial=Trial(FAST_PATH, x.dtype))
    return [*before, step, *after]
