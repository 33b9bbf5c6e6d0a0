"""Convolution. It and its two gradients are each other's gradients, so it has them to any order."""

import math
from typing import Any

from rabbet.core.errors import shape_error
from rabbet.core.primitive import Batch, Primitive
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.nn.windows import (
    Padding,
    PerAxis,
    batch_as_images,
    explicit_pads,
    from_channels_last,
    input_shape,
    output_shape,
    per_axis,
    resolve_window,
    to_channels_last,
)
from rabbet.ops.creation import promote
from rabbet.ops.shapes import repeat, reshape
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.window import Window


def _conv_shape(x: Tensor, kernel: Tensor, *, window: Window, groups: int) -> Spec:
    channels, (per_group, filters) = x.shape[-1], kernel.shape[-2:]
    if channels != per_group * groups or filters % groups:
        raise shape_error(
            "conv",
            f"the input channels must match the kernel, but the {channels} of shape {x.shape} are "
            f"no groups of {per_group} that share the {filters} filters of {kernel.shape}.",
        )
    return Spec(output_shape("conv", x, window, filters), x.dtype)


def _input_grad_shape(grad: Tensor, kernel: Tensor, *, window: Window, groups: int) -> Spec:
    if grad.shape[-1] != kernel.shape[-1]:
        problem = (
            f"an input of shape {grad.shape} must have the last size of kernel {kernel.shape}."
        )
        raise shape_error("conv_transpose", problem)
    return Spec(input_shape("conv_transpose", grad, window, kernel.shape[-2] * groups), grad.dtype)


def _kernel_grad_shape(x: Tensor, grad: Tensor, *, window: Window, groups: int) -> Spec:
    return Spec((*(span.size for span in window), x.shape[-1] // groups, grad.shape[-1]), x.dtype)


def _batch_with_one_kernel(batch: Batch) -> list[Tensor] | None:
    return None if batch.mapped[1] else batch_as_images(batch, shared=batch.inputs[1:])


def _flops(y: View, kernel: View) -> int:
    return 2 * y.size * math.prod(kernel.shape[:-1])


conv_primitive: Primitive = Primitive(
    "conv",
    _conv_shape,
    [
        lambda g, y, x, kernel, **params: conv_input_grad(g, kernel, **params),
        lambda g, y, x, kernel, **params: conv_kernel_grad(x, g, **params),
    ],
    batching=_batch_with_one_kernel,
    flops=lambda y, x, kernel, **_: _flops(y, kernel),
)
conv_input_grad: Primitive = Primitive(
    "conv_input_grad",
    _input_grad_shape,
    [
        lambda g, dx, dy, kernel, **params: conv_primitive(g, kernel, **params),
        lambda g, dx, dy, kernel, **params: conv_kernel_grad(g, dy, **params),
    ],
    batching=_batch_with_one_kernel,
    flops=lambda dx, dy, kernel, **_: _flops(dy, kernel),
)
conv_kernel_grad: Primitive = Primitive(
    "conv_kernel_grad",
    _kernel_grad_shape,
    [
        lambda g, dk, x, dy, **params: conv_input_grad(dy, g, **params),
        lambda g, dk, x, dy, **params: conv_primitive(x, g, **params),
    ],
    flops=lambda dk, x, dy, **_: _flops(dy, dk),
)
# The same, for a gradient that is mostly zeros and a finite partner. A kernel may skip those zeros.
sparse_conv_input_grad = Primitive(
    "sparse_conv_input_grad", _input_grad_shape, decompose=conv_input_grad
)
sparse_conv_kernel_grad = Primitive(
    "sparse_conv_kernel_grad", _kernel_grad_shape, decompose=conv_kernel_grad
)


def _operands(op: str, x: Any, kernel: Any, data_format: str) -> tuple[Tensor, Tensor]:
    x, kernel = promote(x, kernel, inexact=True)
    if x.ndim != kernel.ndim:
        problem = (
            f"an input of shape {x.shape} and a kernel of shape {kernel.shape} differ in rank."
        )
        raise shape_error(op, problem)
    return to_channels_last(op, x, data_format), kernel


def conv(
    x: Any,
    kernel: Any,
    *,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    data_format: str = "channels_last",
) -> Tensor:
    """Cross-correlate `x` with a kernel of shape (*size, channels per group, filters).

    There are as many groups as the kernel's channels go into those of `x`.
    """
    x, kernel = _operands("conv", x, kernel, data_format)
    window = resolve_window("conv", x.shape[1:-1], kernel.shape[:-2], strides, dilation, padding)
    per_group, filters = kernel.shape[-2:]
    groups = max(x.shape[-1] // max(per_group, 1), 1)
    if per_group == 1 and 1 < groups < filters and filters % groups == 0:
        # One filter a channel is the case that has fast kernels.
        x, groups = repeat(x, filters // groups, axis=-1), filters
    return from_channels_last(conv_primitive(x, kernel, window=window, groups=groups), data_format)


def depthwise_conv(
    x: Any,
    kernel: Any,
    *,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    data_format: str = "channels_last",
) -> Tensor:
    """Convolve each channel on its own, with a kernel of shape (*size, channels, multiplier)."""
    x, kernel = _operands("depthwise_conv", x, kernel, data_format)
    *size, channels, multiplier = kernel.shape
    if x.shape[-1] != channels:
        problem = f"an input of shape {x.shape} must have the channels of kernel {kernel.shape}."
        raise shape_error("depthwise_conv", problem)
    grouped = reshape(kernel, (*size, 1, channels * multiplier))
    y = conv(x, grouped, strides=strides, padding=padding, dilation=dilation)
    return from_channels_last(y, data_format)


def conv_transpose(
    x: Any,
    kernel: Any,
    *,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    output_padding: PerAxis | None = None,
    dilation: PerAxis = 1,
    data_format: str = "channels_last",
) -> Tensor:
    """The transpose of `conv`, with a kernel of shape (*size, filters, channels).

    "valid" and "same" give Keras's sizes. Explicit pads are cropped from the result.
    """
    op = "conv_transpose"
    x, kernel = _operands(op, x, kernel, data_format)
    rank, name = x.ndim - 2, padding.lower() if isinstance(padding, str) else None
    steps, gaps = per_axis(op, "strides", strides, rank), per_axis(op, "dilation", dilation, rank)
    extras = per_axis(op, "output_padding", output_padding or 0, rank, lowest=0)
    crops = explicit_pads(op, 0 if name in ("valid", "same") else padding, rank)

    sizes, pads = [], []
    for i, (low, high) in enumerate(crops):
        length, stride, extent = x.shape[i + 1], steps[i], (kernel.shape[i] - 1) * gaps[i] + 1
        last_start = (length - 1) * stride
        if name and output_padding is None:
            size = last_start + (stride if name == "same" else max(extent, stride))
        else:
            size = last_start + (extent % 2 if name == "same" else extent - low - high) + extras[i]
        cropped = max(last_start + extent - size, 0)
        low = cropped // 2 if name == "same" else low
        sizes.append(size)
        pads.append((low, max(cropped - low, 0)))
    if min(sizes) < 0 or any(extra >= stride for extra, stride in zip(extras, steps)):
        problem = f"shape {x.shape} would become {tuple(sizes)}, with output_padding {extras}"
        raise shape_error(op, f"{problem}, which must be less than the strides {steps}.")

    window = resolve_window(op, tuple(sizes), kernel.shape[:-2], steps, gaps, pads)
    return from_channels_last(conv_input_grad(x, kernel, window=window, groups=1), data_format)
