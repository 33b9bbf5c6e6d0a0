"""Fourier transforms along the last axis, on (real, imaginary) pairs. They run on the host."""

from collections.abc import Sequence
from typing import Any

from rabbet.core.errors import shape_error
from rabbet.core.primitive import Gradients, Primitive
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import promote, zeros_like
from rabbet.ops.shapes import concatenate, flip, pad

Pair = tuple[Tensor, Tensor]


def _fft_shape(real: Tensor, imaginary: Tensor) -> list[Spec]:
    if real.shape != imaginary.shape or not real.shape or not real.shape[-1]:
        problem = f"shapes {real.shape} and {imaginary.shape} must be equal, and end in 1 or more."
        raise shape_error("fft", problem)
    return [real.spec, real.spec]


def _fft_pullback(wanted: Any, grads: Sequence[Tensor], outputs: Any, inputs: Any) -> Gradients:
    return fft(*grads[::-1])[::-1]  # Swapping the parts, before and after, gives the adjoint.


_fft = Primitive("fft", _fft_shape, pullback=_fft_pullback, is_stacked=True)


def fft(real: Any, imaginary: Any) -> Pair:
    real, imaginary = _fft.bind(promote(real, imaginary, inexact=True), {})
    return real, imaginary


def ifft(real: Any, imaginary: Any) -> Pair:
    imaginary, real = fft(imaginary, real)
    return real / real.shape[-1], imaginary / real.shape[-1]


def with_length(x: Tensor, length: int) -> Tensor:
    """`x` with its last axis cut to `length`, or filled up to it with zeros."""
    if not x.shape or length < 0:
        raise shape_error("fft", f"shape {x.shape} cannot be given the length {length}.")
    return pad(x[..., :length], [(0, 0)] * (x.ndim - 1) + [(0, max(length - x.shape[-1], 0))])


def rfft(x: Tensor) -> Pair:
    real, imaginary = fft(x, zeros_like(x))
    return real[..., : x.shape[-1] // 2 + 1], imaginary[..., : x.shape[-1] // 2 + 1]


def irfft(real: Tensor, imaginary: Tensor, length: int) -> Tensor:
    def mirrored(half: Tensor, sign: int) -> Tensor:
        half = with_length(half, length // 2 + 1)
        return concatenate([half, sign * flip(half[..., 1 : (length + 1) // 2], -1)], -1)

    return ifft(mirrored(real, 1), mirrored(imaginary, -1))[0]
