"""Cuts a product of any shape into blocks for contraction.c."""

import math
from typing import NamedTuple

from rabbet_kernels.common.expansion import ceil_div
from rabbet_kernels.common.product import Product
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu.launch import Partition, divide_evenly
from rabbet_kernels.cpu.products import (
    TILE_ROWS,
    ProductIndex,
    in_parts,
    index_over,
    product_library,
    result_columns,
)
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import ITEMSIZE, LONG_SUM
from rabbet_kernels.ir.memory import View, merge_axes
from rabbet_kernels.ir.plan import Loop, Step

# The sides of a square block of b. Half the least is the widest tile, and the most fills a
# thread's scratch.
_MIN_SIDE, _MAX_SIDE = 128, 256
_FEW_ROWS = 2 * TILE_ROWS  # These read b so seldom that packing it does not pay.
_MAX_ROW_BLOCK = 128 * TILE_ROWS
_ROWS_WORTH_PACKING = 16 * TILE_ROWS  # Each block of rows packs b again.
_COMPACT_PANELS = 3  # A b no wider than this lies almost as if it were packed.
_TASK_PRODUCTS = 1 << 17
_TASKS_PER_THREAD = 2
# A long sum into a small result, as in a kernel's gradient, is split along its depth.
_MAX_PARTS = 64
_MAX_PARTIAL_ELEMENTS = 1 << 18


class PanelStrides(NamedTuple):
    """How b lies if the kernel reads it as it is. With zeros, each task packs its own blocks."""

    panel: int = 0
    depth: int = 0


class ContractArgs(Struct):
    batch: ProductIndex
    row: ProductIndex
    depth: ProductIndex
    columns: int
    result_columns: int  # As `Launch` has them.
    b_column_stride: int
    b_panels: PanelStrides
    c_part_stride: int  # Each part of a split depth writes a partial sum of its own.
    interleaved: int  # The batch's size if its items share cache lines, as groups do. Else 1.
    parts: Partition
    row_blocks: Partition
    column_blocks: Partition
    depth_block: int


def _deepest_block(side: int) -> int:
    """A depth up to this is taken in one block, of half the width."""
    return side * 3 // 2


LIBRARY = product_library(
    "contraction.c",
    {"contract": ContractArgs},
    TILE_ROWS=TILE_ROWS,
    MAX_ROW_BLOCK=_MAX_ROW_BLOCK,
    MAX_DEPTH_BLOCK=_deepest_block(_MAX_SIDE),
    MAX_PACKED=_MAX_SIDE**2,
)


def _block_side(target: Target) -> int:
    """A packed block of float32 takes half of the L2 cache."""
    side = math.isqrt(target.l2_bytes // 2 // ITEMSIZE["float32"])
    return min(max(side - side % _MIN_SIDE, _MIN_SIDE), _MAX_SIDE)


def _depth_parts(product: Product, side: int) -> Partition:
    depth = product.depth
    most = min(depth // _deepest_block(side), _MAX_PARTS, _MAX_PARTIAL_ELEMENTS // product.c.size)
    most = max(most, 2 * depth // (LONG_SUM * side), 1)
    return divide_evenly(depth, 1 << most.bit_length() - 1)


def _task_count(target: Target, product: Product) -> int:
    worthwhile = product.c.size * product.depth // _TASK_PRODUCTS
    most = target.threads * _TASKS_PER_THREAD if target.threads > 1 else 1
    return max(min(worthwhile, most), 1)


def _blocks(
    rows: int, columns: int, tile_columns: int, most_columns: int, tasks: int
) -> tuple[Partition, Partition]:
    """Blocks of rows and of columns, for about `tasks` tasks. Neither affects a sum."""
    down, across = ceil_div(rows, _MAX_ROW_BLOCK), ceil_div(columns, most_columns)
    while down * across < tasks:
        if rows // down < 2 * _ROWS_WORTH_PACKING and columns > across * tile_columns:
            across *= 2
        elif rows > down * TILE_ROWS:
            down *= 2
        else:
            break
    return divide_evenly(rows, down, TILE_ROWS), divide_evenly(columns, across, tile_columns)


def _in_place(product: Product, lanes: int, width: int) -> PanelStrides:
    """Zeros, unless b is better read where it lies than packed."""
    b, first = product.b, product.batch_rank
    depths = merge_axes(zip(b.shape[first:-1], b.strides[first:]))
    if len(depths) != 1 or b.strides[-1] != 1 or product.columns % lanes:
        return PanelStrides()
    ((_, stride),) = depths
    is_compact = abs(stride) <= _COMPACT_PANELS * width
    if not stride or product.rows > (_ROWS_WORTH_PACKING if is_compact else _FEW_ROWS):
        return PanelStrides()
    return PanelStrides(panel=width, depth=stride)


def _packed(b: View, width: int, steps: list[Step]) -> View:
    """A matrix as panels of that many columns, each contiguous. Zeros fill up the last."""
    (depth, columns), (down, across) = b.shape, b.strides
    whole, rest = divmod(columns, width)
    panels = b.restride((ceil_div(columns, width), depth, width), (width * across, down, across))
    packed = View.fresh(panels.shape, b.dtype)
    steps.append(Loop.copy(panels.narrow(0, 0, whole), packed.narrow(0, 0, whole)))
    if rest:
        source, last = (view.narrow(0, whole, 1) for view in (panels, packed))
        steps.append(Loop.copy(source.narrow(2, 0, rest), last.narrow(2, 0, rest)))
        steps.append(Loop.fill(last.narrow(2, rest, width - rest), 0))
    return packed


def _result_columns(product: Product) -> int:
    """The groups of a convolution lie side by side in each row of the result."""
    c = product.c
    if product.batch_rank == 1 and c.transpose((*range(1, len(c.shape) - 1), 0, -1)).is_contiguous:
        return product.batch_size * product.columns
    return result_columns(product)


def contract(target: Target, product: Product) -> list[Step]:
    side = _block_side(target)
    parts = _depth_parts(product, side)
    product, written, after = in_parts(target, LIBRARY, product, parts.pieces)
    a, b, rows, columns = product.a, product.b, product.rows, product.columns

    lanes = target.vector_bytes // ITEMSIZE[product.accumulator]
    width = target.tile_vectors * lanes
    depth_blocks = 1 if parts.size <= _deepest_block(side) else ceil_div(parts.size, side)
    depth_block = divide_evenly(parts.size, depth_blocks).size
    most_columns = side if depth_block <= side else side // 2
    matrices = product.batch_size * parts.pieces
    tasks_each = ceil_div(_task_count(target, product), matrices)
    row_blocks, column_blocks = _blocks(rows, columns, width, most_columns, tasks_each)

    before: list[Step] = []
    if product.pack_b_ahead:
        b = _packed(b, width, before)
        b_panels = PanelStrides(panel=b.strides[0], depth=b.strides[1])
        down = max(row_blocks.pieces, min(target.threads, tasks_each))
        if rows >= down * _FEW_ROWS and product.b.size <= 2 * side**2:
            # Each thread keeps to its own rows, as it does in the loops before and after.
            row_blocks, column_blocks = divide_evenly(rows, down), divide_evenly(columns, 1)
    else:
        b_panels = _in_place(product, lanes, width)

    is_interleaved = product.batch_rank == 1 and 0 < a.strides[0] < max(a.strides)
    args = ContractArgs(
        batch=index_over(product.batch_axes()),
        row=index_over(product.row_axes()),
        depth=index_over(product.depth_axes()),
        columns=columns,
        result_columns=_result_columns(product),
        b_column_stride=product.b.strides[-1],
        b_panels=b_panels,
        c_part_stride=product.c.size,
        interleaved=product.batch_size if is_interleaved else 1,
        parts=parts,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        depth_block=depth_block,
    )
    tasks = matrices * row_blocks.pieces * column_blocks.pieces
    dtype = product.accumulator
    launch = LIBRARY.launch(
        target,
        "contract",
        dtype,
        (a, b),
        (written,),
        args,
        tasks,
        result_columns=args.result_columns,
    )
    return [*before, launch, *after]
