"""Matrix products: which views cuBLAS can take as they are, and a kernel for integers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rabbet_kernels.cuda.launch import Library
from rabbet_kernels.dtypes import INTEGERS
from rabbet_kernels.expansion import contiguous
from rabbet_kernels.memory import View, merge_axes
from rabbet_kernels.plan import Call, Step

_MAX_SIZE = (1 << 31) - 1  # cuBLAS counts in 32 bits.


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


def gemm(a: View, b: View, c: View, accumulate: bool = False) -> list[Step]:
    """The columns of `c` are contiguous. `a` and `b` are copied if cuBLAS cannot address them."""
    if max(*a.shape[-2:], c.shape[-1], math.prod(c.shape[:-2])) > _MAX_SIZE:
        raise ValueError(
            f"matmul: shapes {a.shape} and {b.shape} pass cuBLAS's {_MAX_SIZE} a side."
        )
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
