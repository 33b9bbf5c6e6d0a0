"""Batches of padded sequences, given the length of each.

`axis` is the one along which the sequences run. The axes of `lengths` stand for the first of the
other axes. Fractional lengths are truncated, and one out of range raises `BoundsError`.
"""

from typing import Any

from rabbet.core.errors import shape_error
from rabbet.core.tensors import Tensor
from rabbet.ops.arguments import check_axis
from rabbet.ops.creation import cast, tensor
from rabbet.ops.elementwise import where
from rabbet.ops.indexing import check_index, gather_along
from rabbet.ops.reductions import positions_along
from rabbet.ops.shapes import expand_dims, reshape, squeeze


def _aligned(op: str, x: Tensor, lengths: Any, axis: int, least: int = 0) -> tuple[Tensor, int]:
    """The lengths, checked and ready to broadcast against `x`, and the axis from the front."""
    lengths, axis = tensor(lengths), check_axis(op, axis, x.shape)
    others = [size for i, size in enumerate(x.shape) if i != axis]
    if lengths.ndim > len(others) or any(n not in (1, m) for n, m in zip(lengths.shape, others)):
        problem = f"lengths of shape {lengths.shape} do not fit {x.shape} without axis {axis}."
        raise shape_error(op, problem)
    checked = check_index(op, lengths, x.shape[axis] + 1, wrap=False, noun="length", least=least)
    padded = reshape(checked, (*lengths.shape, *[1] * (len(others) - lengths.ndim)))
    return expand_dims(padded, axis), axis


def length_mask(x: Any, lengths: Any, axis: int = 1) -> Tensor:
    """True within each sequence. It has the rank of `x`, and size 1 where it does not vary."""
    x = tensor(x)
    ends, axis = _aligned("length_mask", x, lengths, axis)
    return positions_along(x.shape, axis) < cast(ends, "int32")


def sequence_mask(x: Any, lengths: Any, value: Any = 0, axis: int = 1) -> Tensor:
    """`x` with `value` past the end of each sequence."""
    x = tensor(x)
    return where(length_mask(x, lengths, axis), x, cast(value, x.dtype))


def sequence_last(x: Any, lengths: Any, axis: int = 1) -> Tensor:
    """The last step of each sequence, which must have one."""
    x = tensor(x)
    ends, axis = _aligned("sequence_last", x, lengths, axis, least=1)
    return squeeze(gather_along(x, ends - 1, axis), axis)


def sequence_reverse(x: Any, lengths: Any, axis: int = 1) -> Tensor:
    """Each sequence backwards, with its padding left where it is."""
    x = tensor(x)
    ends, axis = _aligned("sequence_reverse", x, lengths, axis)
    steps = positions_along(x.shape, axis)
    return gather_along(x, where(steps < ends, ends - 1 - steps, steps), axis)
