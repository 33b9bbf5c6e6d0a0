"""Convolution as unfold plus cuBLAS, which needs no cuDNN and takes any window."""

import math
from collections.abc import Iterator

from rabbet_kernels.common.expansion import by_group, contiguous, summed_wide
from rabbet_kernels.common.product import Product
from rabbet_kernels.cuda.launch import Launch
from rabbet_kernels.cuda.products import gemm
from rabbet_kernels.cuda.sliding import lanes_for, launch, window_args
from rabbet_kernels.ir.dtypes import ITEMSIZE
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Step
from rabbet_kernels.ir.window import Window, tap_count

MAX_UNFOLDED_BYTES = 1 << 28  # A larger batch is unfolded a few images at a time.


def is_pointwise(window: Window) -> bool:
    """A window of one cell that visits every pixel makes a convolution a plain product."""
    return all(span.size == span.stride == 1 and span.input == span.output for span in window)


def _as_matrices(view: View, groups: int) -> View:
    """A contiguous (..., groups * n) as (groups, rows, n)."""
    width = view.shape[-1]
    return by_group(view.restride((view.size // width, width), (width, 1)), groups)


def _pieces(window: Window, x: View, y: View) -> Iterator[tuple[View, View, View]]:
    """A few images at a time: of the input, unfolded, and of the output."""
    if is_pointwise(window):
        yield x, x, y
        return
    pixels, width = math.prod(y.shape[1:-1]), tap_count(window) * x.shape[-1]
    images = max(MAX_UNFOLDED_BYTES // (pixels * width * ITEMSIZE[x.dtype]), 1)
    for start in range(0, x.shape[0], images):
        count = min(images, x.shape[0] - start)
        unfolded = View.fresh((count * pixels, width), x.dtype)
        yield x.narrow(0, start, count), unfolded, y.narrow(0, start, count)


def _move(call: Call, function: str, source: View, target: View, pixels: View) -> Launch:
    """A thread for each vector of `target`. Those belong to the pixels of `pixels`."""
    window, groups = call.params["window"], call.params["groups"]
    channels = (source if function == "unfold" else target).shape[-1]
    lanes = lanes_for([source, target], channels // groups)
    args = window_args(window, (*pixels.shape[:-1], channels), lanes, target.size // lanes, groups)
    return launch(function, window, [source], target, args, args.count, [lanes])


def _by_products(call: Call, x: View, kernel: View, y: View) -> list[Step]:
    """Whichever of the three `call` writes, from the other two."""
    groups, flipped = call.params["groups"], (0, 2, 1)
    weights = _as_matrices(kernel, groups)
    steps: list[Step] = []
    for i, (images, unfolded, outputs) in enumerate(_pieces(call.params["window"], x, y)):
        columns, rows = _as_matrices(unfolded, groups), _as_matrices(outputs, groups)
        if call.op == "conv_input_grad":
            steps += gemm(Product.of_matrices(rows, weights.transpose(flipped), columns))
            if unfolded is not images:
                steps.append(_move(call, "fold", unfolded, images, images))
            continue
        if unfolded is not images:
            steps.append(_move(call, "unfold", images, unfolded, outputs))
        if call.op == "conv":
            steps += gemm(Product.of_matrices(columns, weights, rows))
        else:
            product = Product.of_matrices(columns.transpose(flipped), rows, weights)
            steps += gemm(product, accumulate=i > 0)
    return steps


def convolve(call: Call) -> list[Step]:
    steps: list[Step] = []
    (first, second), (out,) = contiguous(call.reads, steps), call.writes
    if call.op == "conv":
        return steps + _by_products(call, first, second, out)
    if call.op == "conv_input_grad":
        return steps + _by_products(call, out, second, first)
    return steps + summed_wide(out, lambda total: _by_products(call, first, total, second))
