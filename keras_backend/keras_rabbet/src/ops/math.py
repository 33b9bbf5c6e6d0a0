"""`keras.ops.math`."""

from typing import Any

import rabbet
from keras_rabbet.src.base.conversion import (
    canonical,
    convert_to_tensor,
    floating,
    to_result_type,
    with_room_to_square,
)
from keras_rabbet.src.ops.signals import *  # noqa: F403
from keras_rabbet.src.ops.signals import as_pair
from rabbet import Tensor
from rabbet.core.dtypes import COMPLEX_OF
from rabbet.core.errors import shape_error
from rabbet.numerics import linalg, special
from rabbet.ops import searching
from rabbet.ops.elementwise import root
from rabbet_kernels.ir.dtypes import compute_dtype, reduction_identity


def erf(x: Any) -> Tensor:
    return rabbet.erf(floating(x))


def erfc(x: Any) -> Tensor:
    return special.erfc(floating(x))


def erfinv(x: Any) -> Tensor:
    return special.erfinv(floating(x))


def gammainc(x1: Any, x2: Any) -> Tensor:
    return special.gammainc(*to_result_type(x1, x2, inexact=True))


def rsqrt(x: Any) -> Tensor:
    return rabbet.rsqrt(floating(x))


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.nn.logsumexp(floating(x), axis, keepdims)


def logdet(x: Any) -> Tensor:
    return linalg.slogdet(floating(x))[1]


def cdist(x: Any, y: Any) -> Tensor:
    x, y = to_result_type(x, y, inexact=True)
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise shape_error("cdist", f"shapes {x.shape} and {y.shape} must hold rows of one length.")
    gaps = with_room_to_square(x)[..., None, :] - with_room_to_square(y)[..., None, :, :]
    return root(rabbet.square(gaps).sum(-1)).astype(x.dtype)


def _get_complex_tensor_from_tuple(x: Any) -> Tensor:
    real, imaginary = as_pair(x)
    dtype = COMPLEX_OF.get(real.dtype, "complex64")
    return real.astype(dtype) + imaginary.astype(dtype) * 1j


def _by_segment(reducer: str) -> Any:
    def reduce(
        data: Any, segment_ids: Any, num_segments: Any = None, sorted: Any = False
    ) -> Tensor:
        """As in Keras, an id outside the segments drops its row."""
        data, ids = canonical(data), convert_to_tensor(segment_ids)
        if num_segments is None:
            num_segments = ids.values_for("A segment op without `num_segments`").max(initial=-1) + 1
        count, empty = int(num_segments), reduction_identity(reducer, data.dtype)
        totals = rabbet.full((count + 1, *data.shape[ids.ndim :]), empty, compute_dtype(data.dtype))
        ids = rabbet.where((ids >= 0) & (ids < count), ids, count)
        totals = searching.combine_at(totals, [ids], data, getattr(rabbet, reducer))
        return totals[:count].astype(data.dtype)

    return reduce


segment_sum, segment_prod = _by_segment("add"), _by_segment("multiply")
segment_max, segment_min = _by_segment("maximum"), _by_segment("minimum")


def top_k(x: Any, k: int, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    return searching.top_k(canonical(x), k)


def in_top_k(targets: Any, predictions: Any, k: int) -> Tensor:
    predictions = canonical(predictions)
    is_target = rabbet.nn.one_hot(convert_to_tensor(targets), predictions.shape[-1], dtype="bool")
    score = rabbet.where(is_target, predictions, 0).sum(-1, keepdims=True)
    return ((predictions > score).sum(-1) < k) & is_target.any(-1) & ~rabbet.isnan(score[..., 0])
