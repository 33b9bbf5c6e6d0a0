"""The ops of `keras.ops.nn` that regroup pixels: adaptive pools, patches and blocks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras.src.backend.common.standardization import standardize_data_format

import rabbet
from keras_rabbet.src.base.conversion import canonical, floating
from rabbet import Tensor
from rabbet.core.errors import shape_error
from rabbet.nn.windows import from_channels_last, per_axis, resolve_window, to_channels_last
from rabbet.ops.indexing import gather


def _adaptive(
    op: str, x: Tensor, sizes: Any, data_format: Any, reduce: Callable[..., Tensor]
) -> Tensor:
    """Bin i of n covers the input from floor(i / n) to ceil((i + 1) / n) of its length."""
    data_format = standardize_data_format(data_format)
    x = to_channels_last(op, x, data_format)
    for axis, size in enumerate(per_axis(op, "output_size", sizes, x.ndim - 2), 1):
        edges = np.arange(size + 1)[:, None] * x.shape[axis]
        starts, ends = edges[:-1] // size, -(-edges[1:] // size)
        positions = starts + np.arange((ends - starts).max())
        bins = gather(x, rabbet.tensor(np.minimum(positions, ends - 1), "int64"), axis=axis)
        is_own = rabbet.tensor(positions < ends).reshape(size, -1, *[1] * (x.ndim - axis - 1))
        x = reduce(bins, is_own, axis + 1)
    return from_channels_last(x, data_format)


def adaptive_average_pool(inputs: Any, output_size: Any, data_format: Any = None) -> Tensor:
    def average(bins: Tensor, is_own: Tensor, axis: int) -> Tensor:
        return rabbet.where(is_own, bins, 0).sum(axis) / is_own.sum(1)

    return _adaptive("adaptive_average_pool", floating(inputs), output_size, data_format, average)


def adaptive_max_pool(inputs: Any, output_size: Any, data_format: Any = None) -> Tensor:
    def largest(bins: Tensor, is_own: Tensor, axis: int) -> Tensor:
        return bins.max(axis)  # A short bin repeats its last element.

    return _adaptive("adaptive_max_pool", canonical(inputs), output_size, data_format, largest)


def _patches(op: str, sizes: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    """The margins, and for each (tap, patch) its row and its column in the padded image."""
    margins = per_axis(op, "padding", padding, 2, lowest=0)
    down, across = resolve_window(op, sizes, kernel, stride, dilation, margins)
    rows, columns = (
        np.arange(span.size)[:, None] * span.dilation + np.arange(span.output) * span.stride
        for span in (down, across)
    )
    grid = np.broadcast_arrays(rows[:, None, :, None], columns[None, :, None, :])
    return margins, [part.reshape(down.size * across.size, -1) for part in grid]


def unfold(
    input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    x = canonical(input)
    margins, grid = _patches("unfold", x.shape[2:], kernel_size, dilation, padding, stride)
    patches = rabbet.pad(x, [(0, 0), (0, 0), *zip(margins, margins)])[:, :, grid[0], grid[1]]
    return patches.reshape(len(x), math.prod(patches.shape[1:3]), patches.shape[3])


def fold(
    x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    x, (height, width) = canonical(x), per_axis("fold", "output_size", output_size, 2)
    (top, left), grid = _patches("fold", (height, width), kernel_size, dilation, padding, stride)
    taps, count = grid[0].shape
    if x.shape[1] % taps or x.shape[2] != count:
        raise shape_error("fold", f"shape {x.shape} is not (batch, channels * {taps}, {count}).")
    patches = x.reshape(len(x), x.shape[1] // taps, taps, count).transpose(2, 3, 0, 1)
    images = rabbet.zeros((height + 2 * top, width + 2 * left, *patches.shape[2:]), x.dtype)
    images = rabbet.update(images, grid, patches, add=True).transpose(2, 3, 0, 1)
    return images[..., top : top + height, left : left + width]


def depth_to_space(x: Any, block_size: int, data_format: Any = "channels_last") -> Tensor:
    x, side = canonical(x), block_size
    if standardize_data_format(data_format) == "channels_last":
        batch, height, width, depth = x.shape
        blocks = x.reshape(batch, height, width, side, side * (depth // side**2))
        return rabbet.swapaxes(blocks, 2, 3).reshape(
            batch, height * side, width * side, depth // side**2
        )
    batch, depth, height, width = x.shape
    blocks = x.reshape(batch, depth // side**2, side, side, height, width)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(
        batch, depth // side**2, height * side, width * side
    )


def space_to_depth(x: Any, block_size: int, data_format: Any = "channels_last") -> Tensor:
    x, side = canonical(x), block_size
    if standardize_data_format(data_format) == "channels_last":
        batch, rows, columns, depth = len(x), x.shape[1] // side, x.shape[2] // side, x.shape[3]
        blocks = x.reshape(batch, rows, side, columns, side * depth)
        return rabbet.swapaxes(blocks, 2, 3).reshape(batch, rows, columns, depth * side**2)
    batch, depth, rows, columns = len(x), x.shape[1], x.shape[2] // side, x.shape[3] // side
    blocks = x.reshape(batch, depth, rows, side, columns, side)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(batch, depth * side**2, rows, columns)
