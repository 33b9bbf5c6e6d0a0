"""Launches of sparse_convolution.c: a convolution's gradients, from one that is mostly zeros."""

from rabbet_kernels.common.expansion import ceil_div, combine_partials, contiguous
from rabbet_kernels.common.product import ProductAxis, merged_axes
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu.borders import borders_of, padded, windows_of
from rabbet_kernels.cpu.decoding import FLOAT_FORMATS, FORMAT_CONSTANTS
from rabbet_kernels.cpu.launch import Partition, divide_evenly
from rabbet_kernels.cpu.library import Library
from rabbet_kernels.cpu.products import ProductIndex, index_over
from rabbet_kernels.cpu.target import LINE_FLOATS, Target
from rabbet_kernels.ir.dtypes import ITEMSIZE
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Step
from rabbet_kernels.ir.window import PATCH_FILTERS

_DTYPE = "float32"
_PATCH_PIXELS = 128
_TASKS_PER_THREAD, _WINDOWS_PER_PART = 4, 4
_KERNEL_GRAD_TASKS = 16  # On any machine, since each has sums of its own.
_MIN_PATCHES, _MAX_PATCHES = 4, 128  # In a part. The sums of a longer one would drift.


class SparseConvArgs(Struct):
    format: int  # Of the output's gradient.
    filters: int
    # Where each window starts in the padded input, and each run in a window.
    pixels: ProductIndex
    runs: ProductIndex
    run: int
    input_size: int
    parts: Partition  # Of the input for its gradient, and of the pixels for the kernel's.


LIBRARY = Library(
    ("sparse_convolution.c",),
    dict.fromkeys(("sparse_conv_input_grad", "sparse_conv_kernel_grad"), SparseConvArgs),
    {"PATCH_PIXELS": _PATCH_PIXELS, "PATCH_FILTERS": PATCH_FILTERS, **FORMAT_CONSTANTS},
)


def _arguments(windows: View, grad: View, parts: Partition) -> SparseConvArgs:
    def axes(chosen: slice) -> list[ProductAxis]:
        sizes = windows.shape[chosen]
        unused = (0,) * len(sizes)
        return merged_axes(sizes, windows.strides[chosen], unused, unused)

    *runs, last = axes(slice(len(grad.shape), None))
    runs, run = (runs, last.size) if last.a_stride == 1 else ([*runs, last], 1)
    return SparseConvArgs(
        format=FLOAT_FORMATS[grad.dtype].value,
        filters=grad.shape[-1],
        pixels=index_over(axes(slice(len(grad.shape)))),
        runs=index_over(runs or axes(slice(0))),
        run=run,
        input_size=windows.buffer.nbytes // ITEMSIZE[_DTYPE],
        parts=parts,
    )


def _by_filter(kernel: View) -> View:
    return kernel.transpose((-1, *range(len(kernel.shape) - 1)))


def _input_parts(target: Target, padded: View, windows: View, pixel_axes: int) -> Partition:
    """Small enough for the L2 cache, but several windows long: two tasks both list the pixels
    whose windows cross their border."""
    _, reach = windows.restride(windows.shape[pixel_axes:], windows.strides[pixel_axes:]).reach
    to_fit = ceil_div(padded.buffer.nbytes, target.l2_bytes // 2)
    most = max(padded.buffer.nbytes // (_WINDOWS_PER_PART * reach), target.threads)
    count = min(max(to_fit, _TASKS_PER_THREAD * target.threads), most)
    return divide_evenly(padded.size, count, LINE_FLOATS)


def input_grad(target: Target, call: Call) -> list[Step]:
    steps: list[Step] = []
    (grad, kernel), (dx,), window = call.reads, call.writes, call.params["window"]
    reads = *contiguous([grad], steps), *contiguous([_by_filter(kernel)], steps, _DTYPE)
    sizes = [span.low + span.input + span.high for span in window]
    sums = inside = View.fresh((dx.shape[0], *sizes, dx.shape[-1]), _DTYPE)
    for axis, span in enumerate(window, start=1):
        inside = inside.narrow(axis, span.low, span.input)
    windows = windows_of(inside, window, 1)
    parts = _input_parts(target, sums, windows, len(grad.shape))
    args, is_direct = _arguments(windows, grad, parts), (sums.shape, _DTYPE) == (dx.shape, dx.dtype)
    written = dx if is_direct else sums
    steps.append(LIBRARY.launch(target, call.op, _DTYPE, reads, (written,), args, parts.pieces))
    return steps if is_direct else [*steps, Loop.copy(inside, dx)]


def kernel_grad(target: Target, call: Call) -> list[Step]:
    steps: list[Step] = []
    (x, grad), dk, window = call.reads, _by_filter(call.writes[0]), call.params["window"]
    x = padded(contiguous([x], steps, _DTYPE)[0], borders_of(window), steps)
    windows = windows_of(x, window, 1)
    reads = windows, *contiguous([grad], steps)
    pixels, blocks = grad.size // grad.shape[-1], ceil_div(grad.shape[-1], PATCH_FILTERS)
    patches = ceil_div(pixels, _PATCH_PIXELS)
    to_share = min(ceil_div(_KERNEL_GRAD_TASKS, blocks), patches // _MIN_PATCHES)
    parts = divide_evenly(pixels, max(to_share, ceil_div(patches, _MAX_PATCHES)), _PATCH_PIXELS)
    partials, sums = View.fresh((parts.pieces, *dk.shape), _DTYPE), View.fresh(dk.shape, _DTYPE)
    args, tasks = _arguments(windows, grad, parts), blocks * parts.pieces
    launch = LIBRARY.launch(target, call.op, _DTYPE, reads, (partials,), args, tasks)
    back = (*range(1, len(dk.shape)), 0)
    copy = Loop.copy(sums.transpose(back), call.writes[0])
    return [*steps, launch, combine_partials(partials, sums), copy]
