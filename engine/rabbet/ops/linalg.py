"""Matrix factorizations. They run on the host, through NumPy."""

from typing import Any

from rabbet.errors import locate, shape_error
from rabbet.ops.creation import promote
from rabbet.primitive import Gradients, Primitive
from rabbet.tensors import Spec, Tensor


def _qr_shape(x: Tensor, *, mode: str) -> list[Spec]:
    if x.ndim < 2:
        raise shape_error("qr", f"shape {x.shape} is not that of a matrix.")
    *batch, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    return [Spec((*batch, rows, inner), x.dtype), Spec((*batch, inner, columns), x.dtype)]


def _qr_pullback(*_: Any, mode: str) -> Gradients:
    raise TypeError(f"{locate('qr')}: it has no gradient. Pass its input through stop_gradient.")


_qr = Primitive("qr", _qr_shape, pullback=_qr_pullback)


def qr(x: Any, mode: str = "reduced") -> tuple[Tensor, ...]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: mode must be 'reduced' or 'complete', not {mode!r}.")
    return tuple(_qr.bind(promote(x, inexact=True), {"mode": mode}))
