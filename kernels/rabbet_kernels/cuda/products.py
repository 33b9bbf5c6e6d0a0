"""Matrix products: which views cuBLAS can take as they are, and a kernel for integers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rabbet_kernels.common.expansion import ceil_div, combine_partials, contiguous
from rabbet_kernels.cuda.launch import Library
from rabbet_kernels.ir.dtypes import INTEGERS, LONG_SUM, compute_dtype
from rabbet_kernels.ir.memory import View, merge_axes
from rabbet_kernels.ir.plan import Call, Loop, Step

_MAX_SIZE = (1 << 31) - 1  # cuBLAS counts in 32 bits.
_MAX_DEPTH = 16 * LONG_SUM  # cuBLAS does not say in which order it adds.


class Matrices(NamedTuple):
    """How a batch of matrices lies in memory."""

    is_transposed: bool
    leading: int  # The distance between stored rows.
    batch_stride: int


@dataclass(eq=False)
class Gemm(Step):
    """`writes[0] = reads[0] @ reads[1]`, or `+=` with `accumulate`."""

    layouts: tuple[Matrices, ...]
    accumulate: bool

    @property
    def may_write_state(self) -> bool:
        return False  # cuBLAS does not look at the status.


def _layout(view: View) -> Matrices | None:
    batch = merge_axes(zip(view.shape[:-2], view.strides))
    batch_stride = batch[0][1] if batch else 0
    if len(batch) > 1 or batch_stride < 0:
        return None
    axes = list(zip(view.shape[-2:], view.strides[-2:]))
    for is_transposed in (False, True):
        (rows, row_stride), (columns, column_stride) = axes[::-1] if is_transposed else axes
        leading = row_stride if rows > 1 else columns
        if (column_stride == 1 or columns == 1) and columns <= leading <= _MAX_SIZE:
            return Matrices(is_transposed, leading, batch_stride)
    return None


def _in_parts(a: View, b: View, c: View, accumulate: bool) -> list[Step]:
    """A long product, as the sum of products over stretches of its depth."""
    depth, parts = a.shape[-1], ceil_div(a.shape[-1], _MAX_DEPTH)
    partials = View.fresh((parts + accumulate, *c.shape), compute_dtype(c.dtype))

    def partial(i: int) -> View:
        return partials.restride(c.shape, partials.strides[1:], i * c.size)

    def side_by_side(view: View, stride: int) -> View:
        return view.restride((together, *view.shape[-2:]), (stride, *view.strides[-2:]))

    steps: list[Step] = [Loop.copy(c, partial(parts))] if accumulate else []
    # cuBLAS has one batch axis. Where that is free, the whole parts go in one call.
    together = depth // _MAX_DEPTH if math.prod(c.shape[:-2]) == 1 else 1
    for i in (0, *range(together, parts)):
        stretch = i * _MAX_DEPTH, min(_MAX_DEPTH, depth - i * _MAX_DEPTH)
        views = [
            a.narrow(len(a.shape) - 1, *stretch),
            b.narrow(len(b.shape) - 2, *stretch),
            partial(i),
        ]
        if i == 0 and together > 1:
            strides = _MAX_DEPTH * a.strides[-1], _MAX_DEPTH * b.strides[-2], c.size
            views = list(map(side_by_side, views, strides))
        steps += gemm(views[0], views[1], views[2])
    # A reduction needs a dense target, and the groups of a convolution lie between each other.
    total = View.fresh(c.shape, partials.dtype)
    return [*steps, combine_partials(partials, total), Loop.copy(total, c)]


def gemm(a: View, b: View, c: View, accumulate: bool = False) -> list[Step]:
    """The columns of `c` are contiguous. `a` and `b` are copied if cuBLAS cannot address them."""
    if max(*a.shape[-2:], c.shape[-1], math.prod(c.shape[:-2])) > _MAX_SIZE:
        raise ValueError(
            f"matmul: shapes {a.shape} and {b.shape} pass cuBLAS's {_MAX_SIZE} a side."
        )
    if a.shape[-1] > _MAX_DEPTH and c.dtype != "float64":
        return _in_parts(a, b, c, accumulate)
    steps: list[Step] = []
    a, b = (view if _layout(view) else contiguous([view], steps)[0] for view in (a, b))
    layouts = tuple(layout for view in (a, b, c) if (layout := _layout(view)))
    assert len(layouts) == 3 and not layouts[2].is_transposed
    return [*steps, Gemm((a, b), (c,), layouts, accumulate)]


def matmul(call: Call) -> list[Step]:
    (c,) = call.writes
    if c.dtype not in INTEGERS:
        return gemm(call.reads[0], call.reads[1], c)
    steps: list[Step] = []
    a, b = contiguous(call.reads, steps)
    words = [math.prod(c.shape[:-2]), *a.shape[-2:], c.shape[-1]]
    return [
        *steps,
        Library("products.cu").launch("integer_matmul", [a, b], [c], "Product", words, c.size),
    ]
