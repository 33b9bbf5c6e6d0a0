"""Every image op works on a channels-last batch of floats, and hands back the form it was given."""

from collections.abc import Callable
from typing import Any

from keras.src.backend.common.standardization import standardize_data_format

import rabbet
from keras_rabbet.src.base.conversion import canonical, floating
from rabbet import Tensor
from rabbet.core.errors import shape_error
from rabbet.nn.activations import widen
from rabbet.nn.windows import from_channels_last, to_channels_last


def as_dtype(x: Tensor, dtype: str) -> Tensor:
    return (x if "float" in dtype else rabbet.round(x)).astype(dtype)


def as_batch(
    op: str, images: Any, data_format: Any, as_floats: bool = True
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The batch, and the function that gives a result the rank, layout and dtype of `images`."""
    x, data_format = canonical(images), standardize_data_format(data_format)
    if x.ndim not in (3, 4):
        problem = f"Invalid images rank: expected rank 3, or 4 for a batch, but got {x.shape}."
        raise shape_error(op, problem)

    def restore(result: Tensor) -> Tensor:
        result = from_channels_last(as_dtype(result, x.dtype), data_format)
        return result if x.ndim == 4 else result[0]

    batch = to_channels_last(op, x if x.ndim == 4 else x[None], data_format)
    return widen(floating(batch))[0] if as_floats else batch, restore
