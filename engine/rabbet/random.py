"""Random tensors, each a pure function of a key of two uint32 words.

Every executor draws the same Philox bits, and the distributions are element-wise ops on those.
"""

import math
from typing import Any

from rabbet.errors import shape_error
from rabbet.ops import elementwise as ops
from rabbet.ops.arguments import as_shape
from rabbet.ops.creation import cast, promote
from rabbet.ops.shapes import reshape, unstack
from rabbet.primitive import Primitive
from rabbet.special import rough_erfinv
from rabbet.tensors import Spec, Tensor
from rabbet_kernels.dtypes import Shape


def _random_bits_shape(key: Tensor, *, count: int) -> Spec:
    if key.spec != ((2,), "uint32"):
        raise shape_error("random", f"a key is uint32 of shape (2,), not {key.spec}.")
    return Spec((count,), "uint32")


_random_bits = Primitive("random_bits", _random_bits_shape)


def bits(key: Tensor, shape: Any) -> Tensor:
    shape = as_shape("random", shape)
    return reshape(_random_bits(key, count=math.prod(shape)), shape)


def _unit_interval(words: Tensor) -> Tensor:
    # The midpoints of 2 ** 23 equal cells: exact in float32, and never 0 or 1.
    return (cast(cast(words >> 9, "int32"), "float32") + 0.5) * 2.0**-23


def uniform(key: Tensor, shape: Any) -> Tensor:
    """float32, strictly between 0 and 1."""
    return _unit_interval(bits(key, shape))


def normal(key: Tensor, shape: Shape) -> Tensor:
    """By the Box-Muller transform."""
    radius, turn = map(_unit_interval, unstack(bits(key, (2, *shape))))
    return ops.sqrt(-2 * ops.log(radius)) * ops.cos(2 * math.pi * turn)


def truncated_normal(key: Tensor, shape: Shape) -> Tensor:
    """Within two standard deviations, by inverting erf."""
    target = (2 * uniform(key, shape) - 1) * math.erf(math.sqrt(2))
    return ops.clip(rough_erfinv(target) * math.sqrt(2), -2, 2)


def integers(key: Tensor, shape: Shape, low: Any, high: Any) -> Tensor:
    """int64, from `low` up to but not including `high`. 64 bits a draw make the bias negligible."""
    upper, lower = (cast(words, "uint64") for words in unstack(bits(key, (2, *shape))))
    low, high = promote(cast(low, "int64"), cast(high, "int64"))
    width = cast(ops.maximum(high - low, 1), "uint64")
    return low + cast(ops.fmod(upper << 32 | lower, width), "int64")
