"""Cuts a product of any shape into blocks for contraction.h."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from rabbet_kernels.common.expansion import ceil_div
from rabbet_kernels.common.product import Product
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu import stages
from rabbet_kernels.cpu.launch import Launch, Partition, Tasks, divide_evenly
from rabbet_kernels.cpu.products import (
    ROW_VECTORS,
    TILE_ROWS,
    ProductIndex,
    in_parts,
    index_over,
    product_library,
    result_columns,
)
from rabbet_kernels.cpu.target import LINE_FLOATS, Target
from rabbet_kernels.ir.dtypes import ITEMSIZE, LONG_SUM
from rabbet_kernels.ir.memory import View, merge_axes
from rabbet_kernels.ir.plan import Loop, Step

# Blocks of the depth decide the order of a sum, so they are the same on every machine.
_DEPTH_BLOCK, MAX_DEPTH_BLOCK = 256, 384
_MAX_PACKED = 1 << 16  # Elements of b in a thread's scratch.
_MAX_ROW_BLOCK = 128 * TILE_ROWS
_MAX_BAND_TILES = 8
_RUN_BYTES = 256  # One row waits for b, which leaves the L2 cache sooner in runs of this length.
_MAX_STRETCH = 64  # The depth of a strip, for which zeros.h takes a row.
_MAX_UNPACKED_DEPTH, _MAX_UNPACKED_PANELS = 64, 2  # Of a transposed a.
_OWN_ROWS = range(TILE_ROWS, 257)  # For each thread, in a small product such as an RNN's.
_FEW_ROWS = 2 * TILE_ROWS  # These read b so seldom that packing it does not pay.
_ROWS_WORTH_PACKING = 16 * TILE_ROWS
_COMPACT_PANELS = 3  # A b no wider than this lies almost as if it were packed.
_THREAD_PRODUCTS = 1 << 17  # Fewer do not repay another thread.
_DEPTH_TO_FINISH = 16  # Storing a sum, with its epilogue, takes about as long as so many terms.
# What it costs to bring in a block's operands, as so many more rows or columns.
_ROWS_TO_FETCH_B, _ROWS_TO_PACK_B, _COLUMNS_TO_FETCH_A = 3, 12, 6
_COST_OF_NO_STRIP = 1.15  # A block that is narrower than a strip cannot skip zeros.
LATENESS = 0.25  # How long the others wait for the last thread, as a share of a task.
# A long sum into a small result, as in a kernel's gradient, is split along its depth. Blocks of
# rows cost less once b is packed, so then the result must be smaller still.
_MAX_PARTS = 64
_MAX_PARTIAL_ELEMENTS, _MAX_PARTIAL_ELEMENTS_IF_PACKED = 1 << 18, 1 << 14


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
    band_rows: int  # A block is done band by band, and each band panel by panel.
    packs_a: int  # Each band of a transposed a, which is then one tile high.
    stretch_depth: int  # Of a strip of b that stays in the L1 cache while zeros are skipped.


class Conversion(NamedTuple):
    """What it asks of the blocks, that a kernel converts its operands in its scratch."""

    copies_a: bool = False
    depths_per_element: int = 1  # Of a panel, at the least.
    depth_granule: int = 1
    most_columns: int = _MAX_PACKED
    kept_sums: int = 0  # The room for a block of c, if it is not summed where it lies.

    def can_keep(self, rows: int, columns: int) -> bool:
        return not self.kept_sums or rows * (columns + LINE_FLOATS) <= self.kept_sums


CONSTANTS = {
    "TILE_ROWS": TILE_ROWS,
    "MAX_ROW_BLOCK": _MAX_ROW_BLOCK,
    "MAX_BAND_ROWS": _MAX_BAND_TILES * TILE_ROWS,
    "MAX_DEPTH_BLOCK": MAX_DEPTH_BLOCK,
    "MAX_PACKED": _MAX_PACKED,
    "MAX_STRETCH": _MAX_STRETCH,
    **stages.CONSTANTS,
}
LIBRARY = product_library("contraction.c", {"contract": ContractArgs}, **CONSTANTS)


def _lanes(target: Target, product: Product) -> int:
    return target.vector_bytes // ITEMSIZE[product.accumulator]


def _panel_width(target: Target, product: Product) -> int:
    return target.tile_vectors * _lanes(target, product)


def _width_packed_ahead(target: Target, product: Product) -> int:
    if product.rows == 1 and not target.shared_panel_bytes:
        nbytes = min(ROW_VECTORS * target.vector_bytes, _RUN_BYTES)
    else:
        nbytes = target.panel_bytes
    return nbytes // ITEMSIZE[product.accumulator]


def depth_parts(product: Product, granule: int = 1) -> Partition:
    depth = product.depth
    room = _MAX_PARTIAL_ELEMENTS_IF_PACKED if product.pack_b_ahead else _MAX_PARTIAL_ELEMENTS
    most = min(depth // MAX_DEPTH_BLOCK, _MAX_PARTS, room // product.c.size)
    most = max(most, 2 * depth // (LONG_SUM * _DEPTH_BLOCK), 1)
    return divide_evenly(depth, 1 << most.bit_length() - 1, granule)


@functools.lru_cache(maxsize=1024)
def _fastest_blocks(
    shape: tuple[int, int, int],
    width: int,
    most_rows: int,
    most_panels: int,
    threads: int,
    rows_for_b: int,
    strip: int,
) -> tuple[Partition, Partition]:
    """The blocks of rows and of columns with which `threads` should be done soonest.

    `shape` is the number of matrices, and each one's rows and columns. No choice affects a sum.
    """
    matrices, rows, columns = shape

    def duration(blocks: tuple[Partition, Partition]) -> float:
        down, across = blocks
        rounds = ceil_div(matrices * down.pieces * across.pieces, threads)
        task = (down.size + rows_for_b) * (min(across.size, columns) + _COLUMNS_TO_FETCH_A)
        task_cost = task * (_COST_OF_NO_STRIP if across.size < strip <= columns else 1)
        return (rounds + LATENESS * (threads > 1)) * task_cost

    fewest, panels = ceil_div(rows, most_rows), ceil_div(columns, width)
    multiples = 1, 2, 4, 8, threads, 2 * threads, 4 * threads
    downs = {divide_evenly(rows, ceil_div(fewest, n) * n, TILE_ROWS) for n in multiples}
    counts = {ceil_div(panels, n) for n in range(1, min(panels, most_panels) + 1)}
    acrosses = {divide_evenly(columns, count, width) for count in counts}
    return min(sorted((down, across) for down in downs for across in acrosses), key=duration)


def _blocks(
    target: Target,
    product: Product,
    parts: int,
    depth_block: int,
    packs_b: bool,
    conversion: Conversion,
) -> tuple[Partition, Partition]:
    rows, columns, width = product.rows, product.columns, _panel_width(target, product)
    if product.pack_b_ahead:
        width = max(width, _width_packed_ahead(target, product))
    # The L2 cache holds a block of b, the next one, and what passes of a and c.
    room = min(target.l2_bytes // 4 // ITEMSIZE[product.accumulator], _MAX_PACKED)
    worthwhile = product.c.size * (product.depth + _DEPTH_TO_FINISH) // _THREAD_PRODUCTS
    threads = max(min(worthwhile, target.threads), 1)
    fits = conversion.can_keep(ceil_div(rows, threads), columns)
    is_small = product.pack_b_ahead and product.b.size <= 2 * room
    if is_small and fits and rows // threads in _OWN_ROWS:
        # Each thread keeps all of b, and its own rows, as it does in the loops before and after.
        return divide_evenly(rows, threads), divide_evenly(columns, 1)
    most_panels = max(min(room // depth_block, conversion.most_columns) // width, 1)
    most_rows = _MAX_ROW_BLOCK
    if conversion.kept_sums and depth_block < product.depth:  # Else a band at a time is kept.
        tiles = conversion.kept_sums // (most_panels * width * TILE_ROWS)
        most_rows = min(tiles * TILE_ROWS, most_rows)
    return _fastest_blocks(
        (product.batch_size * parts, rows, columns),
        width,
        most_rows,
        most_panels,
        threads,
        rows_for_b=_ROWS_TO_PACK_B if packs_b else _ROWS_TO_FETCH_B,
        strip=ROW_VECTORS * _lanes(target, product) if product.accumulator == "float32" else 0,
    )


def _band_rows(target: Target, row_bytes: int, packs_a: bool) -> int:
    """A band of c takes a quarter of the L1 cache, where an epilogue still finds it."""
    tiles = 1 if packs_a else min(target.l1_bytes // 4 // (TILE_ROWS * row_bytes), _MAX_BAND_TILES)
    return TILE_ROWS * max(tiles, 1)


def _in_place(target: Target, product: Product) -> PanelStrides:
    """Zeros, unless b is better read where it lies than packed."""
    b, first = product.b, product.batch_rank
    lanes, width = _lanes(target, product), _panel_width(target, product)
    depths = merge_axes(zip(b.shape[first:-1], b.strides[first:]))
    if len(depths) != 1 or b.strides[-1] != 1 or product.columns % lanes:
        return PanelStrides()
    ((_, stride),) = depths
    is_compact = abs(stride) <= _COMPACT_PANELS * width
    packed_width = _width_packed_ahead(target, product) if product.pack_b_ahead else width
    is_packed = stride == product.columns <= packed_width
    most_rows = _ROWS_WORTH_PACKING if is_compact else _FEW_ROWS
    if not is_packed and (not stride or product.pack_b_ahead or product.rows > most_rows):
        return PanelStrides()
    return PanelStrides(panel=width, depth=stride)


def _packed(product: Product, lanes: int, width: int, steps: list[Step]) -> View:
    """b as (*batch, panels, *depths, columns), in panels of that width. Zeros fill up the last."""
    b, first, columns = product.b, product.batch_rank, product.columns
    width = min(width, ceil_div(columns, lanes) * lanes)
    whole, rest = divmod(columns, width)
    panels = b.restride(
        (*b.shape[:first], ceil_div(columns, width), *b.shape[first:-1], width),
        (*b.strides[:first], width * b.strides[-1], *b.strides[first:]),
    )
    packed, across = View.fresh(panels.shape, product.accumulator), len(panels.shape) - 1
    steps.append(Loop.copy(panels.narrow(first, 0, whole), packed.narrow(first, 0, whole)))
    if rest:
        source, last = (view.narrow(first, whole, 1) for view in (panels, packed))
        steps.append(Loop.copy(source.narrow(across, 0, rest), last.narrow(across, 0, rest)))
        steps.append(Loop.fill(last.narrow(across, rest, width - rest), 0))
    return packed


def _result_columns(product: Product) -> int:
    """The groups of a convolution lie side by side in each row of the result."""
    c = product.c
    if product.batch_rank == 1 and c.transpose((*range(1, len(c.shape) - 1), 0, -1)).is_contiguous:
        return product.batch_size * product.columns
    return result_columns(product)


def packed_ahead(
    target: Target, product: Product, steps: list[Step]
) -> tuple[Product, View, PanelStrides]:
    """The product with b in panels, of which only the batch's strides still count; those panels;
    and how they lie. The packing is added to `steps`."""
    first, width = product.batch_rank, _width_packed_ahead(target, product)
    b = _packed(product, _lanes(target, product), width, steps)
    strides = (*b.strides[:first], *product.b.strides[first:])
    product = product._replace(b=product.b._replace(strides=strides))
    panel = b.strides[first] * _panel_width(target, product) // width
    return product, b, PanelStrides(panel=panel, depth=b.shape[-1])


def contract_args(
    target: Target,
    product: Product,
    parts: Partition,
    b_panels: PanelStrides,
    conversion: Conversion,
) -> ContractArgs:
    a, columns, itemsize = product.a, product.columns, ITEMSIZE[product.accumulator]
    elements = ceil_div(parts.size, conversion.depths_per_element)
    depth_blocks = 1 if elements <= MAX_DEPTH_BLOCK else ceil_div(elements, _DEPTH_BLOCK)
    depth_block = divide_evenly(parts.size, depth_blocks, conversion.depth_granule).size
    panel_depth = ceil_div(depth_block, conversion.depths_per_element)
    row_blocks, column_blocks = _blocks(
        target, product, parts.pieces, panel_depth, not b_panels.panel, conversion
    )

    row_axes, depth_axes = product.row_axes(), product.depth_axes()
    block_columns = min(columns, column_blocks.size)
    packs_a = (
        not conversion.copies_a
        and row_axes[-1].a_stride == 1
        and block_columns > _MAX_UNPACKED_PANELS * _panel_width(target, product)
        and depth_block > _MAX_UNPACKED_DEPTH
    )
    # A copy of a's band may take half of the L1 cache.
    row_bytes = itemsize * max(block_columns, panel_depth // 2 * conversion.copies_a)
    fills_cache = _MAX_STRETCH * ROW_VECTORS * target.vector_bytes >= target.l1_bytes
    is_interleaved = product.batch_rank == 1 and 0 < a.strides[0] < max(a.strides)
    return ContractArgs(
        batch=index_over(product.batch_axes()),
        row=index_over(row_axes, product.row_pieces),
        depth=index_over(depth_axes, product.depth_pieces),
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
        band_rows=_band_rows(target, row_bytes, packs_a),
        packs_a=int(packs_a),
        stretch_depth=_MAX_STRETCH // 2 if fills_cache else _MAX_STRETCH,
    )


def count_tasks(args: ContractArgs) -> int:
    return args.batch.size * args.parts.pieces * args.row_blocks.pieces * args.column_blocks.pieces


def share_by_rows(
    launch: Launch,
    product: Product,
    args: ContractArgs,
    conversion: Conversion,
    wrap: Callable[[ContractArgs], Struct] = lambda args: args,
) -> None:
    """Let each thread keep its own rows, if it can. `wrap` makes the kernel's own arguments."""

    def by_rows(blocks: Partition) -> Tasks | None:
        if not conversion.can_keep(blocks.size, args.column_blocks.size):
            return None
        changed = ContractArgs(**{**vars(args), "row_blocks": blocks})
        return Tasks(wrap(changed).words(), count_tasks(changed))

    a, *shared = launch.reads
    is_one_product = product.is_of_matrices and not product.batch_rank and args.parts.pieces == 1
    if is_one_product and a not in shared:
        launch.read_by_all_rows, launch.by_rows = tuple(shared), by_rows


def contract(target: Target, product: Product) -> list[Step]:
    """For operands of one dtype, in which they are also summed."""
    parts = depth_parts(product)
    product, written, after = in_parts(target, LIBRARY, product, parts.pieces)
    before: list[Step] = []
    b = product.b
    b_panels = _in_place(target, product)
    if product.pack_b_ahead and not b_panels.panel:
        product, b, b_panels = packed_ahead(target, product, before)
    args = contract_args(target, product, parts, b_panels, Conversion())
    launch = LIBRARY.launch(
        target,
        "contract",
        product.accumulator,
        (*product.reads_of_a, b),
        (written,),
        args,
        count_tasks(args),
        result_columns=args.result_columns,
    )
    share_by_rows(launch, product, args, Conversion())
    return [*before, launch, *after]
