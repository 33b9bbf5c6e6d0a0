"""The Fourier transforms of `keras.ops.math`, which pass complex values as (real, imaginary)."""

from typing import Any

import numpy as np

import rabbet
from keras_rabbet.src.base.conversion import canonical, convert_to_tensor, floating, to_result_type
from keras_rabbet.src.ops.numpy import pad
from rabbet import Tensor
from rabbet.core.errors import shape_error
from rabbet.ops import fourier
from rabbet.ops.arguments import check_axis
from rabbet.ops.fourier import Pair

_WINDOWS = {"hann": np.hanning, "hamming": np.hamming}


def as_pair(x: Any) -> Pair:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ValueError(f"Input `x` should be a tuple of two tensors, real and imaginary: {x}")
    real, imaginary = to_result_type(*x)
    if real.shape != imaginary.shape:
        problem = f"parts {real.shape} and {imaginary.shape} should have the same shape."
        raise shape_error("fft", f"the real and imaginary {problem}")
    if "float" not in real.dtype:
        raise ValueError(f"The real and imaginary parts must be floats, not {real.dtype}.")
    return real, imaginary


def fft(x: Any) -> Pair:
    return fourier.fft(*as_pair(x))


def _on_two_axes(transform: Any, x: Any) -> Pair:
    real, imaginary = as_pair(x)
    for _ in range(2):
        real, imaginary = (rabbet.swapaxes(part, -1, -2) for part in transform(real, imaginary))
    return real, imaginary


def fft2(x: Any) -> Pair:
    return _on_two_axes(fourier.fft, x)


def ifft2(x: Any) -> Pair:
    return _on_two_axes(fourier.ifft, x)


def rfft(x: Any, fft_length: int | None = None) -> Pair:
    x = floating(x)
    return fourier.rfft(x if fft_length is None else fourier.with_length(x, fft_length))


def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    real, imaginary = as_pair(x)
    natural = 2 * real.shape[check_axis("irfft", -1, real.shape)] - 2
    return fourier.irfft(real, imaginary, natural if fft_length is None else fft_length)


def _frames(count: int, length: int, stride: int) -> Tensor:
    return rabbet.arange(count)[:, None] * stride + rabbet.arange(length)


def _check_stride(stride: int) -> None:
    if not isinstance(stride, int | np.integer) or stride < 1:
        raise ValueError(f"`sequence_stride` must be a positive integer, not {stride}.")


def extract_sequences(x: Any, sequence_length: int, sequence_stride: int) -> Tensor:
    x = canonical(x)
    _check_stride(sequence_stride)
    room = x.shape[check_axis("extract_sequences", -1, x.shape)] - sequence_length
    return x[..., _frames(max(room // sequence_stride + 1, 0), sequence_length, sequence_stride)]


def _window(window: Any, length: int, fft_length: int, dtype: str) -> Tensor:
    """The weights of a frame, with the window in its middle."""
    if fft_length < length:
        raise ValueError(f"`fft_length` must equal or pass sequence_length {length}: {fft_length}")
    if window is None:
        return rabbet.ones(fft_length, dtype)
    if isinstance(window, str):
        if window not in _WINDOWS:
            raise ValueError(f"If a string is passed to `window`, it is one of {list(_WINDOWS)}.")
        window = _WINDOWS[window](length + 1)[:-1] if length > 1 else [1]
    weights, before = convert_to_tensor(window, dtype), (fft_length - length) // 2
    if weights.shape != (length,):
        problem = f"The shape of `window` must be equal to ({length},), not {weights.shape}."
        raise shape_error("stft", problem)
    return rabbet.pad(weights, [(before, fft_length - length - before)])


def stft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> Pair:
    x = canonical(x)
    if x.dtype not in ("float32", "float64"):
        raise TypeError(f"stft takes `float32` or `float64`, not {x.dtype}.")
    weights = _window(window, sequence_length, fft_length, x.dtype)
    if center:
        x = pad(x, [(0, 0)] * (x.ndim - 1) + [(fft_length // 2,) * 2], "reflect")
    return fourier.rfft(extract_sequences(x, fft_length, sequence_stride) * weights)


def _overlapped(frames: Tensor, stride: int) -> Tensor:
    *batch, count, length = frames.shape
    total = rabbet.zeros(((count - 1) * stride + length, *batch), frames.dtype)
    frames = rabbet.moveaxis(frames, (-2, -1), (0, 1))
    total = rabbet.update(total, [_frames(count, length, stride)], frames, add=True)
    return rabbet.moveaxis(total, 0, -1)


def istft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    _check_stride(sequence_stride)
    frames = irfft(x, fft_length)
    check_axis("istft", -2, frames.shape)
    weights = _window(window, sequence_length, fft_length, frames.dtype)
    signal = _overlapped(frames * weights, sequence_stride)
    if window is not None:
        squares = rabbet.broadcast_to(weights * weights, frames.shape[-2:])
        cover = _overlapped(squares, sequence_stride)
        signal = signal / rabbet.where(cover > 1e-10, cover, 1)
    margin = fft_length // 2 if center else 0
    length = signal.shape[-1] - 2 * margin if length is None else length
    return fourier.with_length(signal[..., margin:], length)
