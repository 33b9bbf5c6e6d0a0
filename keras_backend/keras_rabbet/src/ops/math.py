"""`keras.ops.math`."""

from typing import Any

import rabbet
from keras_rabbet.src.conversion import canonical, convert_to_tensor, floating, promote
from rabbet import Tensor, special
from rabbet.errors import shape_error


def erf(x: Any) -> Tensor:
    return rabbet.erf(floating(x))


def erfinv(x: Any) -> Tensor:
    return special.erfinv(floating(x))


def gammainc(x1: Any, x2: Any) -> Tensor:
    return special.gammainc(*promote(x1, x2, inexact=True))


def rsqrt(x: Any) -> Tensor:
    return rabbet.rsqrt(floating(x))


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return rabbet.nn.logsumexp(floating(x), axis, keepdims)


def segment_sum(
    data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False
) -> Tensor:
    """As in Keras, an id outside the segments drops its row."""
    data, ids = canonical(data), convert_to_tensor(segment_ids)
    count = int(ids.max()) + 1 if num_segments is None else int(num_segments)
    totals = rabbet.zeros((count + 1, *data.shape[ids.ndim :]), data.dtype)
    ids = rabbet.where((ids >= 0) & (ids < count), ids, count)
    return rabbet.update(totals, [ids], data, add=True)[:count]


def top_k(x: Any, k: int, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    x = canonical(x)
    if not x.shape or not 0 <= k <= x.shape[-1]:
        raise shape_error("top_k", f"the last axis of shape {x.shape} has no {k} elements.")
    # Sorting the reversed row upward, then reading from its end, puts the first of a tie first.
    indices = x.shape[-1] - 1 - rabbet.argsort(x[..., ::-1])[..., ::-1][..., :k]
    return rabbet.take_along_axis(x, indices, -1), indices


def in_top_k(targets: Any, predictions: Any, k: int) -> Tensor:
    predictions = canonical(predictions)
    is_target = rabbet.nn.one_hot(convert_to_tensor(targets), predictions.shape[-1], dtype="bool")
    score = rabbet.where(is_target, predictions, 0).sum(-1, keepdims=True)
    return ((predictions > score).sum(-1) < k) & is_target.any(-1) & ~rabbet.isnan(score[..., 0])
