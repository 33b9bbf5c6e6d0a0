"""`keras.ops.nn`."""

import math
from typing import Any

from keras.src.backend import config
from keras.src.backend.common.standardization import standardize_data_format

import rabbet
from keras_rabbet.src.base.conversion import (
    canonical,
    convert_to_tensor,
    floating,
    or_floatx,
    to_result_type,
    with_room_to_square,
)
from keras_rabbet.src.base.replica_context import replica_context
from keras_rabbet.src.ops.activations import *  # noqa: F403
from keras_rabbet.src.ops.pixels import *  # noqa: F403
from rabbet import Tensor, nn
from rabbet.core.errors import shape_error
from rabbet.nn import ctc
from rabbet.nn.activations import widen
from rabbet.nn.labels import label_mask
from rabbet.nn.norms import standardize
from rabbet.ops.arguments import check_axes


def _window(strides: Any, padding: Any, data_format: Any) -> dict[str, Any]:
    data_format = standardize_data_format(data_format)
    return {"strides": strides, "padding": padding, "data_format": data_format}


def max_pool(
    inputs: Any,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: Any = None,
) -> Tensor:
    return nn.max_pool(canonical(inputs), pool_size, **_window(strides, padding, data_format))


def average_pool(
    inputs: Any,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: Any = None,
) -> Tensor:
    return nn.average_pool(floating(inputs), pool_size, **_window(strides, padding, data_format))


def conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: Any = None,
    dilation_rate: Any = 1,
) -> Tensor:
    window = _window(strides, padding, data_format)
    return nn.conv(*to_result_type(inputs, kernel), dilation=dilation_rate, **window)


def depthwise_conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: Any = None,
    dilation_rate: Any = 1,
) -> Tensor:
    window = _window(strides, padding, data_format)
    return nn.depthwise_conv(*to_result_type(inputs, kernel), dilation=dilation_rate, **window)


def separable_conv(
    inputs: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: Any = None,
    dilation_rate: Any = 1,
) -> Tensor:
    x = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(x, pointwise_kernel, data_format=data_format)


def conv_transpose(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: Any = None,
    dilation_rate: Any = 1,
) -> Tensor:
    options = {"output_padding": output_padding, **_window(strides, padding, data_format)}
    return nn.conv_transpose(*to_result_type(inputs, kernel), dilation=dilation_rate, **options)


def one_hot(
    x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    return nn.one_hot(convert_to_tensor(x, sparse=sparse), num_classes, axis, or_floatx(dtype))


def multi_hot(
    x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    x = convert_to_tensor(x, "int32", sparse)
    is_hot = nn.one_hot(x, num_classes, axis, "bool").any(1 if x.ndim > 1 else 0)
    return is_hot.astype(or_floatx(dtype))


def _clipped(probabilities: Tensor) -> Tensor:
    """In at least float32, since in 16 bits `1 - epsilon` is 1."""
    return rabbet.clip(widen(probabilities)[0], config.epsilon(), 1 - config.epsilon())


def _log_probabilities(output: Tensor, axis: int) -> Tensor:
    return rabbet.log(_clipped(output / output.sum(axis, keepdims=True)))


def _same_shape(op: str, target: Any, output: Any) -> list[Tensor]:
    target, output = to_result_type(target, output, inexact=True)
    if target.shape != output.shape:
        shapes = f"target.shape={target.shape}, output.shape={output.shape}"
        raise shape_error(op, f"`target` and `output` must have the same shape. Received: {shapes}")
    return [target, output]


def categorical_crossentropy(
    target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    target, output = _same_shape("categorical_crossentropy", target, output)
    if from_logits:
        return nn.cross_entropy(output, target, axis)
    return -(target * _log_probabilities(widen(output)[0], axis)).sum(axis).astype(output.dtype)


def sparse_categorical_crossentropy(
    target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    target, output = convert_to_tensor(target), floating(output)
    if target.ndim == output.ndim > 0 and target.shape[axis] == 1:
        target = rabbet.squeeze(target, axis)
    if from_logits:
        return nn.sparse_cross_entropy(output, target, axis)
    chosen = rabbet.where(label_mask(target, output, axis), output, 0).sum(axis)
    return -rabbet.log(_clipped(chosen / widen(output)[0].sum(axis))).astype(output.dtype)


def binary_crossentropy(target: Any, output: Any, from_logits: bool = False) -> Tensor:
    output = floating(output)
    target, output = _same_shape("binary_crossentropy", rabbet.cast(target, output.dtype), output)
    if from_logits:
        return target * nn.softplus(-output) + (1 - target) * nn.softplus(output)
    chance = _clipped(output)
    loss = -(target * rabbet.log(chance) + (1 - target) * rabbet.log(1 - chance))
    return loss.astype(output.dtype)


def ctc_loss(
    target: Any, output: Any, target_length: Any, output_length: Any, mask_index: int = 0
) -> Tensor:
    steps, labels, lengths = map(convert_to_tensor, (output_length, target, target_length))
    return ctc.loss(widen(floating(output))[0], steps, labels, lengths, mask_index)


def ctc_decode(
    inputs: Any,
    sequence_lengths: Any,
    strategy: str = "greedy",
    beam_width: int = 100,
    top_paths: int = 1,
    merge_repeated: bool = True,
    mask_index: int | None = 0,
) -> Any:
    if strategy not in ("greedy", "beam_search"):
        raise ValueError(f"Invalid strategy {strategy!r}: it is 'greedy' or 'beam_search'.")
    logits, steps = widen(floating(inputs))[0], convert_to_tensor(sequence_lengths)
    blank = range(logits.shape[-1])[-1 if mask_index is None else mask_index]
    if strategy == "greedy":
        return ctc.decode_greedily(logits, steps, blank, merge_repeated)
    return ctc.decode_by_beams(logits, steps, blank, beam_width, top_paths)


def psnr(x1: Any, x2: Any, max_val: Any) -> Tensor:
    a, b = to_result_type(x1, x2, inexact=True)
    if a.shape != b.shape:
        raise shape_error("psnr", f"shapes {a.shape} and {b.shape} must match.")
    errors = with_room_to_square(a) - b
    errors = errors / convert_to_tensor(max_val, errors.dtype)
    return (rabbet.log((errors * errors).mean()) * (-10 / math.log(10))).astype(a.dtype)


def moments(
    x: Any, axes: Any, keepdims: bool = False, synchronized: bool = False
) -> tuple[Tensor, Tensor]:
    x = floating(x)
    mean, variance = nn.moments(x, axes, keepdims)
    if synchronized and (replica := replica_context.replica):
        mean, variance = replica.moments(mean, variance, x.size // max(mean.size, 1))
    # Keras keeps a variance that overflows float16 at the largest finite value.
    return mean, rabbet.minimum(variance, 65504) if variance.dtype == "float16" else variance


def batch_normalization(
    x: Any,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: float = 1e-3,
) -> Tensor:
    return nn.batch_norm(floating(x), mean, variance, scale, offset, axis=axis, epsilon=epsilon)


def layer_normalization(
    x: Any, gamma: Any = None, beta: Any = None, axis: Any = -1, epsilon: Any = None
) -> Tensor:
    x = floating(x)
    axes = check_axes("layer_normalization", axis, x.shape)
    shape = [size if i in axes else 1 for i, size in enumerate(x.shape)]

    def fitted(parameter: Any) -> Tensor | None:
        if parameter is None:
            return None
        parameter = convert_to_tensor(parameter, x.dtype)
        broadcasts = parameter.ndim == x.ndim or axes == (x.ndim - 1,)
        return parameter if broadcasts else parameter.reshape(shape)

    epsilon = config.epsilon() if epsilon is None else epsilon
    return standardize(x, axes, epsilon, fitted(gamma), fitted(beta))


def rms_normalization(x: Any, scale: Any = None, axis: Any = -1, epsilon: Any = None) -> Tensor:
    x = floating(x)
    x = x if x.ndim else x[None]
    axes = check_axes("rms_normalization", axis, x.shape)
    scale = None if scale is None else convert_to_tensor(scale, x.dtype)
    epsilon = config.epsilon() if epsilon is None else epsilon
    return standardize(x, axes, epsilon, scale, is_centred=False)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """`flash_attention` only chooses among GPU kernels, and Keras refuses the soft cap itself."""
    operands = to_result_type(query, key, value)
    return nn.attention(*operands, bias=bias, mask=mask, scale=scale, causal=is_causal)
