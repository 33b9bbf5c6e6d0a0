"""Filters that treat each channel alike."""

from typing import Any

import rabbet
from keras_rabbet.src.base.conversion import convert_to_tensor
from keras_rabbet.src.ops.image.layout import as_batch
from rabbet import Tensor
from rabbet.core.errors import shape_error
from rabbet.nn.windows import per_axis


def filtered(x: Tensor, down: Any, across: Any) -> Tensor:
    """`x`, with zeros around it, under the outer product of two lines of weights."""
    for line, shape in ((down, (-1, 1, 1, 1)), (across, (1, -1, 1, 1))):
        kernel = rabbet.repeat(rabbet.tensor(line, x.dtype).reshape(shape), x.shape[-1], 2)
        x = rabbet.nn.depthwise_conv(x, kernel, padding="same")
    return x


def bell(size: int, sigma: Tensor) -> Tensor:
    offsets = rabbet.arange(size).astype(sigma.dtype) - (size - 1) / 2
    # A sigma of 0 means no blur, where 0 / 0 would give NaN.
    return rabbet.nn.softmax(-0.5 * rabbet.square(offsets / rabbet.maximum(abs(sigma), 1e-6)))


def gaussian_blur(
    images: Any, kernel_size: Any = (3, 3), sigma: Any = (1.0, 1.0), data_format: Any = None
) -> Tensor:
    x, restore = as_batch("gaussian_blur", images, data_format)
    sizes = per_axis("gaussian_blur", "kernel_size", kernel_size, 2)
    sigmas = rabbet.broadcast_to(convert_to_tensor(sigma, x.dtype), 2)
    return restore(filtered(x, *map(bell, sizes, sigmas)))


def sobel_edges(images: Any, data_format: Any = None) -> Tensor:
    if len(shape := convert_to_tensor(images).shape) != 4:
        raise shape_error("sobel_edges", f"shape {shape} is not that of a batch of images.")
    x, restore = as_batch("sobel_edges", images, data_format)
    slope, smooth = (-1, 0, 1), (1, 2, 1)
    edges = filtered(x, slope, smooth), filtered(x, smooth, slope)
    return rabbet.stack(list(map(restore, edges)), -1)
