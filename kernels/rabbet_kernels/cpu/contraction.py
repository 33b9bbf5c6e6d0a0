"""Blocks a product of two strided arrays for contraction.c."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from rabbet_kernels.cpu.launch import Launch, library_kernel
from rabbet_kernels.dtypes import ITEMSIZE, Shape
from rabbet_kernels.expansion import ceil_div, combine_partials
from rabbet_kernels.memory import View, merge_axes, row_major_strides
from rabbet_kernels.plan import Call, Loop, Step

DTYPES = ("float32", "float64", "int32")

_TILE_ROWS = 6
# A packed block of b stays in the L2 cache, and a tile's rows of a in L1.
_MAX_DEPTH_BLOCK = 384
_MAX_COLUMN_BLOCK = 128
_MAX_ROW_BLOCK = 128 * _TILE_ROWS
_ROWS_WORTH_PACKING = 16 * _TILE_ROWS  # Each block of rows packs b again.
_TASK_PRODUCTS = 1 << 17
_TASKS_PER_THREAD = 2
# A long sum into a small result, as in a kernel's gradient, is split along its depth.
_MAX_PARTS = 64
_MAX_PARTIAL_ELEMENTS = 1 << 18


def _even_blocks(size: int, count: int, granule: int = 1) -> tuple[int, int]:
    """The size and number of about `count` equal blocks."""
    block = ceil_div(ceil_div(size, count), granule) * granule
    return block, ceil_div(size, block)


def _index(sizes: Shape, a: Iterable[int], b: Iterable[int], c: Iterable[int]) -> list[int]:
    axes = merge_axes(zip(sizes, a, b, c)) or [(1, 0, 0, 0)]
    return [len(axes), math.prod(sizes), *(number for axis in axes for number in axis)]


@dataclass(frozen=True)
class Contractor:
    vector_bytes: int
    vector_registers: int
    threads: int

    def matmul(self, call: Call) -> list[Step]:
        (a, b), (c,) = call.reads, call.writes
        return self.contract(a, b, c, batch_rank=len(c.shape) - 2, depth_rank=1)

    def contract(self, a: View, b: View, c: View, batch_rank: int, depth_rank: int) -> list[Step]:
        """a is (*batch, *rows, *depths), b is (*batch, *depths, columns) and c is (*batch, *rows,
        columns), with contiguous columns."""
        batch, depths = c.shape[:batch_rank], b.shape[batch_rank:-1]
        depth = math.prod(depths)
        most_parts = min(depth // _MAX_DEPTH_BLOCK, _MAX_PARTS, _MAX_PARTIAL_ELEMENTS // c.size)
        part_depth, parts = _even_blocks(depth, 1 << max(most_parts, 1).bit_length() - 1)
        target, after = c, list[Loop]()
        if parts > 1:
            target = View.fresh((parts, *c.shape), c.dtype)
            after.append(combine_partials(target, c))
        c_strides = row_major_strides(c.shape) if parts > 1 else c.strides

        rows, columns = c.shape[batch_rank:-1], c.shape[-1]
        tile_vectors = self.vector_registers // 8
        row_blocks, column_blocks = self._blocks(
            math.prod(rows),
            columns,
            tile_columns=tile_vectors * self.vector_bytes // ITEMSIZE[c.dtype],
            tasks=ceil_div(self._task_count(c.size * depth), math.prod(batch) * parts),
        )
        depth_block, _ = _even_blocks(part_depth, ceil_div(part_depth, _MAX_DEPTH_BLOCK))
        args = [
            *(columns, b.strides[-1], c.size, depth_block, part_depth, parts),
            *(*row_blocks, *column_blocks),
            *_index(batch, a.strides, b.strides, c_strides),
            *_index(rows, a.strides[batch_rank:], [0] * len(rows), c_strides[batch_rank:]),
            *_index(depths, a.strides[-depth_rank:], b.strides[batch_rank:], [0] * depth_rank),
        ]
        kernel = library_kernel(
            "contraction.c",
            "contract",
            c.dtype,
            TILE_ROWS=_TILE_ROWS,
            TILE_VECTORS=tile_vectors,
            MAX_ROW_BLOCK=_MAX_ROW_BLOCK,
            MAX_DEPTH_BLOCK=_MAX_DEPTH_BLOCK,
            MAX_COLUMN_BLOCK=_MAX_COLUMN_BLOCK,
        )
        tasks = math.prod(batch) * parts * row_blocks[1] * column_blocks[1]
        return [Launch((a, b), (target,), kernel, args, tasks), *after]

    def _task_count(self, products: int) -> int:
        worthwhile = min(products // _TASK_PRODUCTS, self.threads * _TASKS_PER_THREAD)
        return max(worthwhile, 1) if self.threads > 1 else 1

    @staticmethod
    def _blocks(rows: int, columns: int, tile_columns: int, tasks: int) -> tuple[Shape, Shape]:
        """Blocks of rows and of columns, for about `tasks` tasks. Neither affects a sum."""
        down, across = ceil_div(rows, _MAX_ROW_BLOCK), ceil_div(columns, _MAX_COLUMN_BLOCK)
        while down * across < tasks:
            if rows // down < 2 * _ROWS_WORTH_PACKING and columns > across * tile_columns:
                across *= 2
            elif rows > down * _TILE_ROWS:
                down *= 2
            else:
                break
        return _even_blocks(rows, down, _TILE_ROWS), _even_blocks(columns, across, tile_columns)
