"""Ops that rearrange elements without computing on them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.core.errors import shape_error
from rabbet.core.primitive import Assembly, Batch, Gradients, Movement
from rabbet.core.tensors import Spec, Tensor
from rabbet.ops.arguments import Axes, as_ints, as_shape, check_axes, check_axis, replace_axis
from rabbet.ops.creation import promote, tensor
from rabbet_kernels.ir.dtypes import Shape
from rabbet_kernels.ir.memory import View

Ranges = tuple[range, ...]


def all_mapped(batch: Batch) -> list[Tensor]:
    pairs = zip(batch.inputs, batch.mapped)
    return [x if is_mapped else broadcast_to(x, (batch.size, *x.shape)) for x, is_mapped in pairs]


def aligned(batch: Batch, rank: int) -> list[Tensor]:
    """The inputs, ready to broadcast to `rank` axes behind the mapped one."""
    return [
        reshape(x, (batch.size, *[1] * (rank + 1 - x.ndim), *x.shape[1:])) if is_mapped else x
        for x, is_mapped in zip(batch.inputs, batch.mapped)
    ]


def batch_by_shifting(batch: Batch) -> Sequence[Tensor]:
    """The batching rule of an op that only needs its params to make way for the new axis."""
    shifts: dict[str, Callable[[Any], Any]] = {
        "axis": lambda axis: axis + 1,
        "axes": lambda axes: tuple(axis + 1 for axis in axes),
        "shape": lambda shape: (batch.size, *shape),
        "ranges": lambda ranges: (range(batch.size), *ranges),
    }
    shifted = {key: shifts[key](param) for key, param in batch.params.items() if key in shifts}
    return batch.bind(all_mapped(batch), **shifted)


def _reshape_shape(x: Tensor, *, shape: Shape) -> Spec:
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        problem = f"the {x.size} elements of shape {x.shape} cannot take shape {shape}."
        raise shape_error("reshape", problem)
    return Spec(as_shape("reshape", shape), x.dtype)


def _reshape_gradient(grad: Tensor, out: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    return reshape(grad, x.shape)


reshape_primitive = Movement(
    "reshape", _reshape_shape, [_reshape_gradient], view=View.reshape, batching=batch_by_shifting
)


def reshape(x: Any, shape: Any) -> Tensor:
    """`x` in another shape, one of whose sizes may be -1."""
    x, sizes = tensor(x), as_ints(shape)
    known = -math.prod(sizes)
    if sizes.count(-1) == 1 and known > 0 and x.size % known == 0:
        sizes = replace_axis(sizes, sizes.index(-1), x.size // known)
    return x if sizes == x.shape else reshape_primitive(x, shape=sizes)


def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    x = tensor(x)
    sizes = list(x.shape)
    for position in sorted(check_axes("expand_dims", axis, x.shape, added=len(as_ints(axis)))):
        sizes.insert(position, 1)
    return reshape(x, sizes)


def squeeze(x: Any, axis: Axes = None) -> Tensor:
    x = tensor(x)
    axes = check_axes("squeeze", axis, x.shape)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise shape_error("squeeze", f"axis {axis} of shape {x.shape} does not have size 1.")
    return reshape(x, [size for i, size in enumerate(x.shape) if size != 1 or i not in axes])


def _transpose_shape(x: Tensor, *, axes: Shape) -> Spec:
    if sorted(axes) != list(range(x.ndim)):
        raise shape_error("transpose", f"axes {axes} must name each axis of shape {x.shape} once.")
    return Spec(tuple(x.shape[axis] for axis in axes), x.dtype)


def _transpose_gradient(grad: Tensor, out: Tensor, x: Tensor, *, axes: Shape) -> Tensor:
    return transpose(grad, [axes.index(axis) for axis in range(x.ndim)])


def _batch_transpose(batch: Batch) -> Sequence[Tensor]:
    return batch.bind(batch.inputs, axes=(0, *(axis + 1 for axis in batch.params["axes"])))


transpose_primitive = Movement(
    "transpose",
    _transpose_shape,
    [_transpose_gradient],
    view=View.transpose,
    batching=_batch_transpose,
)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    x = tensor(x)
    unchanged = tuple(range(x.ndim))
    order = unchanged[::-1] if axes is None else check_axes("transpose", axes, x.shape)
    return x if order == unchanged else transpose_primitive(x, axes=order)


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    x = tensor(x)
    moved, places = (check_axes("moveaxis", axes, x.shape) for axes in (source, destination))
    if len(moved) != len(places):
        raise shape_error("moveaxis", f"axes {source} cannot move to {destination}.")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return transpose(x, order)


def swapaxes(x: Any, first: int, second: int) -> Tensor:
    x = tensor(x)
    a, b = (check_axis("swapaxes", axis, x.shape) for axis in (first, second))
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def _broadcast_shape(x: Tensor, *, shape: Shape) -> Spec:
    if x.ndim > len(shape) or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1])):
        raise shape_error("broadcast_to", f"shape {x.shape} cannot be broadcast to {shape}.")
    return Spec(shape, x.dtype)


def _broadcast_gradient(grad: Tensor, out: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    return grad  # Every gradient is summed down to its input's shape.


def _batch_broadcast(batch: Batch) -> Sequence[Tensor]:
    shape = batch.params["shape"]
    return [broadcast_to(aligned(batch, len(shape))[0], (batch.size, *shape))]


broadcast_primitive = Movement(
    "broadcast_to",
    _broadcast_shape,
    [_broadcast_gradient],
    view=View.broadcast_to,
    batching=_batch_broadcast,
)


def broadcast_to(x: Any, shape: Any) -> Tensor:
    x, sizes = tensor(x), as_shape("broadcast_to", shape)
    return x if sizes == x.shape else broadcast_primitive(x, shape=sizes)


def _check_ranges(op: str, ranges: Ranges, shape: Shape) -> None:
    ends = ((i, size) for r, size in zip(ranges, shape) if r for i in (r[0], r[-1]))
    if len(ranges) != len(shape) or not all(0 <= i < size for i, size in ends):
        raise shape_error(op, f"{ranges} do not lie within shape {shape}.")


def _slice_shape(x: Tensor, *, ranges: Ranges) -> Spec:
    _check_ranges("slice", ranges, x.shape)
    return Spec(tuple(map(len, ranges)), x.dtype)


def _slice_gradient(grad: Tensor, out: Tensor, x: Tensor, *, ranges: Ranges) -> Tensor:
    return unslice_primitive(grad, ranges=ranges, shape=x.shape)


def _unslice_shape(x: Tensor, *, ranges: Ranges, shape: Shape) -> Spec:
    _check_ranges("pad", ranges, shape)
    return Spec(as_shape("pad", shape), x.dtype)


def _unslice_gradient(
    grad: Tensor, out: Tensor, x: Tensor, *, ranges: Ranges, shape: Shape
) -> Tensor:
    return slice_primitive(grad, ranges=ranges)


def _unslice_parts(out: View, shapes: list[Shape], *, ranges: Ranges, shape: Shape) -> list[View]:
    return [out.slice(ranges)]


slice_primitive = Movement(
    "slice", _slice_shape, [_slice_gradient], view=View.slice, batching=batch_by_shifting
)
# Zeros of `shape`, with the input at `ranges`.
unslice_primitive = Assembly(
    "unslice", _unslice_shape, [_unslice_gradient], parts=_unslice_parts, batching=batch_by_shifting
)


def slice_ranges(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """The positions of `x` that one range per axis lists."""
    if list(ranges) == list(map(range, x.shape)):
        return x
    return slice_primitive(x, ranges=tuple(r or range(0) for r in ranges))


def flip(x: Any, axis: Axes = None) -> Tensor:
    x = tensor(x)
    axes = check_axes("flip", axis, x.shape)
    return slice_ranges(x, [range(n)[:: -1 if i in axes else 1] for i, n in enumerate(x.shape)])


def pad(x: Any, widths: Sequence[Sequence[int]]) -> Tensor:
    """`x` inside a border of zeros, given a (before, after) pair for each axis."""
    x, pairs = tensor(x), [as_ints(pair) for pair in widths]
    if len(pairs) != x.ndim or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        problem = f"shape {x.shape} needs {x.ndim} pairs of widths from 0 up, not {pairs}."
        raise shape_error("pad", problem)
    shape = tuple(low + size + high for size, (low, high) in zip(x.shape, pairs))
    ranges = tuple(range(low, low + size) for size, (low, _) in zip(x.shape, pairs))
    return x if shape == x.shape else unslice_primitive(x, ranges=ranges, shape=shape)


def _split_shape(x: Tensor, *, axis: int, sizes: Shape) -> list[Spec]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=-1) < 0:
        problem = f"axis {axis} of shape {x.shape} cannot be split into sizes {sizes}."
        raise shape_error("split", problem)
    return [Spec(replace_axis(x.shape, axis, size), x.dtype) for size in sizes]


def _split_pullback(
    wanted: Any, grads: list[Tensor], outputs: Any, inputs: Any, *, axis: int, sizes: Shape
) -> Gradients:
    return [concatenate(grads, axis)]


def _split_view(x: View, *, axis: int, sizes: Shape) -> list[View]:
    starts = itertools.accumulate(sizes, initial=0)
    return [x.narrow(axis, start, size) for start, size in zip(starts, sizes)]


def _concatenate_shape(*parts: Tensor, axis: int) -> Spec:
    rank, rest = parts[0].ndim, replace_axis(parts[0].shape, axis)
    if any(x.ndim != rank or replace_axis(x.shape, axis) != rest for x in parts[1:]):
        shapes = " and ".join(map(str, dict.fromkeys(x.shape for x in parts)))
        raise shape_error("concatenate", f"shapes {shapes} may differ only on axis {axis}.")
    size = sum(x.shape[axis] for x in parts)
    return Spec(replace_axis(parts[0].shape, axis, size), parts[0].dtype)


def _concatenate_pullback(
    wanted: Any, grads: list[Tensor], outputs: Any, parts: Sequence[Tensor], *, axis: int
) -> Gradients:
    return split(grads[0], [x.shape[axis] for x in parts], axis)


def _concatenate_parts(out: View, shapes: list[Shape], *, axis: int) -> list[View]:
    return _split_view(out, axis=axis, sizes=tuple(shape[axis] for shape in shapes))


split_primitive = Movement(
    "split", _split_shape, pullback=_split_pullback, view=_split_view, batching=batch_by_shifting
)
concatenate_primitive = Assembly(
    "concatenate",
    _concatenate_shape,
    pullback=_concatenate_pullback,
    parts=_concatenate_parts,
    batching=batch_by_shifting,
)


def split(x: Any, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut into that many equal parts, or into parts of the listed sizes."""
    x = tensor(x)
    axis = check_axis("split", axis, x.shape)
    if isinstance(sizes, int):
        if sizes < 1 or x.shape[axis] % sizes:
            problem = f"axis {axis} of shape {x.shape} cannot be split into {sizes} equal parts."
            raise shape_error("split", problem)
        sizes = [x.shape[axis] // sizes] * sizes
    return list(split_primitive.bind([x], {"axis": axis, "sizes": as_ints(sizes)}))


def unstack(x: Any, axis: int = 0) -> list[Tensor]:
    x = tensor(x)
    count = x.shape[check_axis("unstack", axis, x.shape)]
    return [squeeze(part, axis) for part in split(x, count, axis)] if count else []


def concatenate(parts: Sequence[Any], axis: int = 0) -> Tensor:
    tensors = promote(*parts)
    if not tensors:
        raise shape_error("concatenate", "there is nothing to join.")
    return concatenate_primitive(*tensors, axis=check_axis("concatenate", axis, tensors[0].shape))


def stack(parts: Sequence[Any], axis: int = 0) -> Tensor:
    tensors = promote(*parts)
    if not tensors or any(x.shape != tensors[0].shape for x in tensors):
        shapes = list(dict.fromkeys(x.shape for x in tensors))
        raise shape_error("stack", f"the parts must have one shape, but have {shapes}.")
    return concatenate([expand_dims(x, axis) for x in tensors], axis)


def repeat(x: Any, times: int, axis: int) -> Tensor:
    """Each element along `axis`, that many times in a row."""
    x = tensor(x)
    axis = check_axis("repeat", axis, x.shape)
    size = x.shape[axis]
    spread = broadcast_to(expand_dims(x, axis + 1), replace_axis(x.shape, axis, size, times))
    return reshape(spread, replace_axis(x.shape, axis, size * times))
