"""Products with too few rows or columns to fill the tiles of contraction.c."""

import math

from rabbet_kernels.common.expansion import ceil_div, combine_partials, contiguous
from rabbet_kernels.cpu.launch import Launch, even_blocks, index_words, library_kernel
from rabbet_kernels.ir.dtypes import ITEMSIZE, LONG_SUM
from rabbet_kernels.ir.memory import View, merge_axes
from rabbet_kernels.ir.plan import Step

# thin.c takes a large b with long contiguous runs. Its sums for a block of columns stay in L1.
_THIN_ELEMENTS, _THIN_RUN, _THIN_ROWS, _THIN_COLUMNS = 1 << 17, 64, 8, 4096
_DOT_ROWS, _MAX_PARTS = 12, 64
_NARROW_COLUMNS = 4
_LONG_DOT = 16 * LONG_SUM  # For a sum that the lanes of a vector share.
_NARROW_DEPTHS = range(32, _LONG_DOT)  # narrow.c never splits a sum.
_NARROW_ROWS = 64  # Fewer do not repay transposing b.


def few_rows(a: View, b: View, c: View) -> list[Step]:
    """Launches of thin.c, or none if it does not suit the operands."""
    (*batch, rows, depth), columns = a.shape, c.shape[-1]
    if b.size < _THIN_ELEMENTS or c.strides[-1] != 1:
        return []
    tasks = min(ceil_div(depth * columns, _THIN_ELEMENTS // 2), _MAX_PARTS)
    if rows <= _THIN_ROWS and b.strides[-1] == 1 and columns >= _THIN_RUN:
        name, b_stride = "sum_of_rows", b.strides[-2]
        column_blocks = _THIN_COLUMNS, ceil_div(columns, _THIN_COLUMNS)
        to_share = min(ceil_div(tasks, column_blocks[1]), 8)
        parts = even_blocks(depth, max(to_share, ceil_div(depth, LONG_SUM)), 8)
    elif rows <= _DOT_ROWS and a.strides[-1] == b.strides[-2] == 1 and depth >= _THIN_RUN:
        name, b_stride = "dot_products", b.strides[-1]
        parts = even_blocks(depth, ceil_div(depth, _LONG_DOT), 16)
        column_blocks = even_blocks(columns, ceil_div(tasks, parts[1]), 8)
    else:
        return []
    target = View.fresh((parts[1], *c.shape), c.dtype) if parts[1] > 1 else c
    c_strides = target.strides[-len(c.shape) :]
    args = [
        *(rows, columns, depth, *a.strides[-2:], b_stride, c_strides[-2], c.size),
        *(*parts, *column_blocks, *index_words(tuple(batch), a.strides, b.strides, c_strides)),
    ]
    tasks = math.prod(batch) * parts[1] * column_blocks[1]
    kernel = library_kernel("thin.c", name, c.dtype, MAX_ROWS=_THIN_ROWS)
    launch = Launch((a, b), (target,), kernel, args, tasks)
    return [launch] if target is c else [launch, combine_partials(target, c)]


def few_columns(a: View, b: View, c: View, batch_rank: int, vector_bytes: int) -> list[Step]:
    """Launches of narrow.c, or none. The operands are those of `Contractor.contract`."""
    batch, rows, columns = c.shape[:batch_rank], c.shape[batch_rank:-1], c.shape[-1]
    depths = b.shape[batch_rank:-1]
    depth, count = math.prod(depths), math.prod(rows)
    is_large = a.size >= 4 * _THIN_ELEMENTS and count >= _NARROW_ROWS
    if not (columns <= _NARROW_COLUMNS and is_large and depth in _NARROW_DEPTHS):
        return []
    *runs, (run, stride) = merge_axes(zip(depths, a.strides[-len(depths) :]))
    if stride != 1 or run * ITEMSIZE[a.dtype] < vector_bytes:
        return []
    steps: list[Step] = []
    columns_first = (*range(batch_rank), -1, *range(batch_rank, len(b.shape) - 1))
    (b,) = contiguous([b.transpose(columns_first)], steps)
    row_blocks = even_blocks(count, ceil_div(count * depth, _THIN_ELEMENTS), 4)
    unused = [0] * len(a.shape)
    args = [
        *(run, *row_blocks),
        *index_words(batch, a.strides, b.strides, c.strides),
        *index_words(rows, a.strides[batch_rank:], unused, c.strides[batch_rank:]),
        *index_words(tuple(n for n, _ in runs), (s for _, s in runs), unused, unused),
    ]
    kernel = library_kernel("narrow.c", "few_columns", c.dtype, COLUMNS=columns)
    return [*steps, Launch((a, b), (c,), kernel, args, math.prod(batch) * row_blocks[1])]
