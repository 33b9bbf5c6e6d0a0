"""Launches of few_rows.c: a few rows times a large matrix that has long contiguous runs."""

from rabbet_kernels.common.expansion import ceil_div
from rabbet_kernels.common.product import Product
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu.launch import Partition, divide_evenly
from rabbet_kernels.cpu.products import (
    ProductIndex,
    in_parts,
    index_over,
    product_library,
    result_columns,
)
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import LONG_SUM
from rabbet_kernels.ir.plan import Step

_MIN_ELEMENTS, _MIN_RUN = 1 << 17, 64  # Of b.
_MAX_SUMMED_ROWS, _MAX_DOTTED_ROWS = 8, 12
_MAX_TASKS, _MAX_SHARED_PARTS = 64, 8
_STREAMS = 8  # Rows or columns of b that are read side by side.
_COLUMN_BLOCK = 4096  # A row's sums stay in any L1 cache. It bears on how the depth is split.
_WIDEST_VECTOR = 16
_LONG_DOT = _WIDEST_VECTOR * LONG_SUM  # For a sum that the lanes of a vector share.


class FewRowsArgs(Struct):
    batch: ProductIndex
    rows: int
    columns: int
    depth: int
    a_row_stride: int
    a_depth_stride: int
    b_stride: int  # Along whichever of its axes is not contiguous.
    c_row_stride: int
    c_part_stride: int
    parts: Partition
    column_blocks: Partition


LIBRARY = product_library(
    "few_rows.c",
    {"sum_of_rows": FewRowsArgs, "dot_products": FewRowsArgs},
    MAX_SUMMED_ROWS=_MAX_SUMMED_ROWS,
    STREAMS=_STREAMS,
)


def few_rows(target: Target, product: Product) -> list[Step]:
    """For a product of matrices. Empty if these kernels do not suit it."""
    a, b = product.a, product.b
    if b.size < _MIN_ELEMENTS or product.c.strides[-1] != 1:
        return []
    rows, depth, columns = product.rows, product.depth, product.columns
    tasks = min(ceil_div(depth * columns, _MIN_ELEMENTS // 2), _MAX_TASKS)
    if rows <= _MAX_SUMMED_ROWS and b.strides[-1] == 1 and columns >= _MIN_RUN:
        name, b_stride = "sum_of_rows", b.strides[-2]
        column_blocks = Partition(_COLUMN_BLOCK, ceil_div(columns, _COLUMN_BLOCK))
        to_share = min(ceil_div(tasks, column_blocks.pieces), _MAX_SHARED_PARTS)
        parts = divide_evenly(depth, max(to_share, ceil_div(depth, LONG_SUM)), _STREAMS)
    elif rows <= _MAX_DOTTED_ROWS and a.strides[-1] == b.strides[-2] == 1 and depth >= _MIN_RUN:
        name, b_stride = "dot_products", b.strides[-1]
        parts = divide_evenly(depth, ceil_div(depth, _LONG_DOT), _WIDEST_VECTOR)
        column_blocks = divide_evenly(columns, ceil_div(tasks, parts.pieces), _STREAMS)
    else:
        return []
    product, written, after = in_parts(target, LIBRARY, product, parts.pieces)
    args = FewRowsArgs(
        batch=index_over(product.batch_axes()),
        rows=rows,
        columns=columns,
        depth=depth,
        a_row_stride=a.strides[-2],
        a_depth_stride=a.strides[-1],
        b_stride=b_stride,
        c_row_stride=product.c.strides[-2],
        c_part_stride=product.c.size,
        parts=parts,
        column_blocks=column_blocks,
    )
    tasks = product.batch_size * parts.pieces * column_blocks.pieces
    launch = LIBRARY.launch(
        target,
        name,
        product.accumulator,
        (a, b),
        (written,),
        args,
        tasks,
        result_columns=result_columns(product),
    )
    return [launch, *after]
