"""Scaled dot-product attention. compiler/passes/attention finds this composition, and fuses it."""

from typing import Any

import numpy as np

from rabbet.core.errors import shape_error
from rabbet.core.tensors import Tensor
from rabbet.nn.activations import softmax, widen
from rabbet.ops.arguments import broadcast_shapes
from rabbet.ops.creation import arange, cast, promote, tensor
from rabbet.ops.elementwise import where
from rabbet.ops.shapes import repeat, swapaxes, transpose

# Finite, so that a query with every key masked attends evenly instead of giving NaN.
_MASKED_SCORE = -0.7 * float(np.finfo(np.float32).max)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and query.shape[3] == key.shape[3]
        and (key.shape[0] in (1, query.shape[0]) or query.shape[0] == 1)
        and key.shape[2] > 0
        and query.shape[2] % key.shape[2] == 0
    ):
        raise shape_error(
            "attention",
            f"query {query.shape}, key {key.shape} and value {value.shape} must each be (batch, "
            "length, heads, size), and the key's heads must divide the query's.",
        )


def _fitting(operand: Tensor, scores: Tensor) -> Tensor:
    if broadcast_shapes("attention", scores.shape, operand.shape) != scores.shape:
        problem = f"a mask or bias of shape {operand.shape} is larger than scores {scores.shape}."
        raise shape_error("attention", problem)
    return operand


def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    causal: bool = False,
) -> Tensor:
    """Attend over inputs of shape (batch, length, heads, size). Query heads may share key heads.

    `bias` and `mask` broadcast to (batch, heads, query length, key length). `scale` defaults to
    `size ** -0.5`.
    """
    query, key, value = promote(query, key, value, inexact=True)
    _check_shapes(query, key, value)
    key, value = (repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))

    (queries, dtype), (keys, _) = widen(query), widen(key)
    scale = max(query.shape[3], 1) ** -0.5 if scale is None else scale
    scores = swapaxes(queries * tensor(scale, queries.dtype), 1, 2) @ transpose(keys, (0, 2, 3, 1))
    if bias is not None:
        scores = scores + _fitting(tensor(bias, scores.dtype), scores)
    if mask is not None:
        scores = where(_fitting(tensor(mask), scores), scores, _MASKED_SCORE)
    if causal:
        is_past = arange(key.shape[1]) <= arange(query.shape[1])[:, None]
        scores = where(is_past, scores, _MASKED_SCORE)
    return swapaxes(cast(softmax(scores), dtype) @ swapaxes(value, 1, 2), 1, 2)
