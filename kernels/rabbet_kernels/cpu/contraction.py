"""Blocks a product of two strided arrays for contraction.c."""

import math
from dataclasses import dataclass

from rabbet_kernels.common.expansion import ceil_div, combine_partials
from rabbet_kernels.cpu import thin
from rabbet_kernels.cpu.launch import Launch, even_blocks, index_words, library_kernel
from rabbet_kernels.ir.dtypes import ITEMSIZE, LONG_SUM, Shape
from rabbet_kernels.ir.memory import View, merge_axes, row_major_strides
from rabbet_kernels.ir.plan import Call, Loop, Step

DTYPES = ("float32", "float64", "int32")

_TILE_ROWS = 6
# A packed block of b stays in the L2 cache, and a tile's rows of a in L1.
_MAX_DEPTH_BLOCK = 384
_SQUARE_BLOCK = 256
_FEW_ROWS = 2 * _TILE_ROWS  # These read b so seldom that packing it does not pay.
_MAX_ROW_BLOCK = 128 * _TILE_ROWS
_ROWS_WORTH_PACKING = 16 * _TILE_ROWS  # Each block of rows packs b again.
_COMPACT_PANELS = 3  # A b no wider than this lies almost as if it were packed.
_TASK_PRODUCTS = 1 << 17
_TASKS_PER_THREAD = 2
# A long sum into a small result, as in a kernel's gradient, is split along its depth.
_MAX_PARTS = 64
_MAX_PARTIAL_ELEMENTS = 1 << 18
_MACROS = {
    "TILE_ROWS": _TILE_ROWS,
    "MAX_ROW_BLOCK": _MAX_ROW_BLOCK,
    "MAX_DEPTH_BLOCK": _MAX_DEPTH_BLOCK,
    "MAX_PACKED": _SQUARE_BLOCK**2,
}


def _blocks(
    rows: int, columns: int, tile_columns: int, most_columns: int, tasks: int
) -> tuple[Shape, Shape]:
    """Blocks of rows and of columns, for about `tasks` tasks. Neither affects a sum."""
    down, across = ceil_div(rows, _MAX_ROW_BLOCK), ceil_div(columns, most_columns)
    while down * across < tasks:
        if rows // down < 2 * _ROWS_WORTH_PACKING and columns > across * tile_columns:
            across *= 2
        elif rows > down * _TILE_ROWS:
            down *= 2
        else:
            break
    return even_blocks(rows, down, _TILE_ROWS), even_blocks(columns, across, tile_columns)


def _in_place(b: View, batch_rank: int, rows: int, width: int) -> int:
    """The stride of the depth, if `b` is better read where it lies than packed. Otherwise 0."""
    depths = merge_axes(zip(b.shape[batch_rank:-1], b.strides[batch_rank:]))
    if len(depths) != 1 or b.strides[-1] != 1:
        return 0
    ((_, stride),) = depths
    is_compact = abs(stride) <= _COMPACT_PANELS * width
    return stride if rows <= (_ROWS_WORTH_PACKING if is_compact else _FEW_ROWS) else 0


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


@dataclass(frozen=True)
class Contractor:
    vector_bytes: int
    vector_registers: int
    threads: int

    def matmul(self, call: Call) -> list[Step]:
        (a, b), (c,) = call.reads, call.writes
        batch_rank = len(c.shape) - 2
        flipped = (view.transpose((*range(batch_rank), -1, -2)) for view in (b, a, c))
        pack_ahead = 1 in call.invariant and batch_rank == 0
        return (
            (not pack_ahead and thin.few_rows(a, b, c))
            or (c.shape[-1] == 1 and thin.few_rows(*flipped))
            or self.contract(a, b, c, batch_rank, depth_rank=1, pack_ahead=pack_ahead)
        )

    def contract(
        self, a: View, b: View, c: View, batch_rank: int, depth_rank: int, pack_ahead: bool = False
    ) -> list[Step]:
        """a is (*batch, *rows, *depths), b is (*batch, *depths, columns) and c is (*batch, *rows,
        columns), with contiguous columns. With `pack_ahead`, earlier steps pack the matrix b."""
        if narrow := thin.few_columns(a, b, c, batch_rank, self.vector_bytes):
            return narrow
        batch, depths = c.shape[:batch_rank], b.shape[batch_rank:-1]
        depth = math.prod(depths)
        most_parts = min(depth // _MAX_DEPTH_BLOCK, _MAX_PARTS, _MAX_PARTIAL_ELEMENTS // c.size)
        most_parts = max(most_parts, 2 * depth // (LONG_SUM * _SQUARE_BLOCK))
        part_depth, parts = even_blocks(depth, 1 << max(most_parts, 1).bit_length() - 1)
        target, after = c, list[Loop]()
        if parts > 1:
            target = View.fresh((parts, *c.shape), c.dtype)
            after.append(combine_partials(target, c))
        c_strides = row_major_strides(c.shape) if parts > 1 else c.strides

        rows, columns, steps = c.shape[batch_rank:-1], c.shape[-1], list[Step]()
        tile_vectors, lanes = self.vector_registers // 8, self.vector_bytes // ITEMSIZE[c.dtype]
        width = tile_vectors * lanes
        most_depth = _MAX_DEPTH_BLOCK if part_depth <= _MAX_DEPTH_BLOCK else _SQUARE_BLOCK
        depth_block, _ = even_blocks(part_depth, ceil_div(part_depth, most_depth))
        most_columns = _SQUARE_BLOCK if depth_block <= _SQUARE_BLOCK else _SQUARE_BLOCK // 2
        tasks = ceil_div(self._task_count(c.size * depth), math.prod(batch) * parts)
        row_blocks, column_blocks = _blocks(math.prod(rows), columns, width, most_columns, tasks)

        read, b_layout = b, (0, 0)
        if pack_ahead:
            read, b_layout = _packed(b, width, steps), (depth * width, width)
            down = max(row_blocks[1], min(self.threads, tasks))
            if math.prod(rows) >= down * _FEW_ROWS and b.size <= 2 * _SQUARE_BLOCK**2:
                # Each thread keeps to its own rows, as it does in the loops before and after.
                row_blocks, column_blocks = even_blocks(math.prod(rows), down), (columns, 1)
        elif columns % lanes == 0 and (stride := _in_place(b, batch_rank, math.prod(rows), width)):
            b_layout = width, stride

        is_interleaved = batch_rank == 1 and 0 < a.strides[0] < max(a.strides)
        args = [
            *(columns, b.strides[-1], c.size, depth_block, batch[0] if is_interleaved else 1),
            *(*b_layout, part_depth, parts),
            *(*row_blocks, *column_blocks),
            *index_words(batch, a.strides, b.strides, c_strides),
            *index_words(rows, a.strides[batch_rank:], [0] * len(rows), c_strides[batch_rank:]),
            *index_words(depths, a.strides[-depth_rank:], b.strides[batch_rank:], [0] * depth_rank),
        ]
        kernel = library_kernel(
            "contraction.c", "contract", c.dtype, TILE_VECTORS=tile_vectors, **_MACROS
        )
        tasks = math.prod(batch) * parts * row_blocks[1] * column_blocks[1]
        return [*steps, Launch((a, read), (target,), kernel, args, tasks), *after]

    def _task_count(self, products: int) -> int:
        worthwhile = min(products // _TASK_PRODUCTS, self.threads * _TASKS_PER_THREAD)
        return max(worthwhile, 1) if self.threads > 1 else 1
