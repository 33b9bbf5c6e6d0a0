"""Launches of few_columns.c: a large product whose columns would leave most of a vector idle."""

from rabbet_kernels.common.expansion import ceil_div, contiguous
from rabbet_kernels.common.product import Product
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu.launch import Partition, divide_evenly
from rabbet_kernels.cpu.library import Library
from rabbet_kernels.cpu.products import PRODUCT_DTYPES, ProductIndex, index_over
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import ITEMSIZE, LONG_SUM
from rabbet_kernels.ir.plan import Step

MAX_COLUMNS = 4
_ROWS_AT_ONCE = 4
_TASK_ELEMENTS, _MIN_TASKS = 1 << 17, 4  # Of a.
_THREAD_ELEMENTS = 1 << 12
_DEPTHS = range(32, 16 * LONG_SUM)  # The lanes of a vector share a sum, which is never split.
_MIN_ROWS = 64  # Fewer do not repay transposing b.


class FewColumnsArgs(Struct):
    batch: ProductIndex
    row: ProductIndex
    runs: ProductIndex  # The depth is these, each `run` elements long.
    run: int
    columns: int
    row_blocks: Partition


LIBRARY = Library(
    ("few_columns.c",),
    {"few_columns": FewColumnsArgs},
    {"MAX_FEW_COLUMNS": MAX_COLUMNS, "ROWS_AT_ONCE": _ROWS_AT_ONCE},
    PRODUCT_DTYPES,
)


def few_columns(target: Target, product: Product) -> list[Step]:
    """Empty if the kernel does not suit the product."""
    a, b, c, batch_rank = product.a, product.b, product.c, product.batch_rank
    repays_transposing = product.pack_b_ahead or a.size >= _MIN_TASKS * _TASK_ELEMENTS
    if product.columns > MAX_COLUMNS or not repays_transposing or product.depth_pieces:
        return []
    rows, depth = product.rows, product.depth
    if rows < _MIN_ROWS or depth not in _DEPTHS:
        return []
    steps: list[Step] = []
    last = len(b.shape) - 1
    (by_column,) = contiguous(
        [b.transpose((*range(batch_rank), last, *range(batch_rank, last)))], steps
    )
    columns_last = (*range(batch_rank), *range(batch_rank + 1, last + 1), batch_rank)
    product = product._replace(b=by_column.transpose(columns_last))
    *runs, run = product.depth_axes()
    if run.a_stride != 1 or run.size * ITEMSIZE[a.dtype] < target.vector_bytes:
        return []
    # However little the work, each thread may have its own rows in cache from the step before.
    sharers = min(target.threads, ceil_div(rows * depth, _THREAD_ELEMENTS))
    blocks = max(ceil_div(rows * depth, _TASK_ELEMENTS), sharers)
    row_blocks = divide_evenly(rows, blocks, _ROWS_AT_ONCE)
    args = FewColumnsArgs(
        batch=index_over(product.batch_axes()),
        row=index_over(product.row_axes(), product.row_pieces),
        runs=index_over(runs or [run._replace(size=1)]),
        run=run.size,
        columns=product.columns,
        row_blocks=row_blocks,
    )
    tasks, dtype = product.batch_size * row_blocks.pieces, product.accumulator
    reads = *product.reads_of_a, by_column
    return [*steps, LIBRARY.launch(target, "few_columns", dtype, reads, (c,), args, tasks)]
