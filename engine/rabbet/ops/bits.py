"""Reading the bytes of a tensor as a dtype of another size."""

from rabbet.core.dtypes import REAL_OF
from rabbet.core.errors import shape_error
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import arange, bitcast, cast
from rabbet.ops.elementwise import imag, real
from rabbet.ops.shapes import reshape, stack
from rabbet_kernels.ir.dtypes import ITEMSIZE


def reinterpret(x: Tensor, dtype: str) -> Tensor:
    """The last axis grows or shrinks to hold the same bytes, lowest first."""
    old, new = ITEMSIZE[x.dtype], ITEMSIZE[dtype]
    if old == new:
        return bitcast(x, dtype="uint8") != 0 if dtype == "bool" else bitcast(x, dtype=dtype)
    if not x.shape or x.shape[-1] * old % new:
        raise shape_error("view", f"the last axis of {x.spec} does not divide into {dtype}.")
    shape = (*x.shape[:-1], x.shape[-1] * old // new)
    if x.dtype in REAL_OF:
        parts = stack([real(x), imag(x)], -1)
        return reinterpret(reshape(parts, (*x.shape[:-1], 2 * x.shape[-1])), dtype)
    if dtype in REAL_OF:
        parts = cast(reinterpret(x, REAL_OF[dtype]), dtype)
        return parts[..., ::2] + 1j * parts[..., 1::2]

    words, wide = bitcast(x, dtype=f"uint{8 * old}"), f"uint{8 * max(old, new)}"
    shifts = arange(0, 8 * max(old, new), 8 * min(old, new), wide)
    if new < old:
        words = reshape(words[..., None] >> shifts, shape)
    else:
        words = (cast(reshape(words, (*shape, new // old)), wide) << shifts).sum(-1)
    return reinterpret(cast(words, f"uint{8 * new}"), dtype)
