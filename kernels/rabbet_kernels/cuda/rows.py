"""Lays a loop over rows out for the GPU. That follows from its shape and the card alone."""

import math
from collections.abc import Sequence

from rabbet_kernels.common.expansion import ceil_div
from rabbet_kernels.cuda.card import Card
from rabbet_kernels.cuda.divisors import INDEX_LIMIT
from rabbet_kernels.cuda.launch import Launch
from rabbet_kernels.cuda.row_source import WARP, RowArgs, RowLayout, RowOperand, Stages, row_kernel
from rabbet_kernels.cuda.vectors import VECTOR_BYTES, Access
from rabbet_kernels.ir.dtypes import ITEMSIZE
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Loop, Result, Step, Trial
from rabbet_kernels.ir.rows import Rows

FAST_PATH = "rows"

_MAX_WIDTH = 8
_MAX_LANES, _MAX_ITEMS = 512, 32  # For a row, and for a thread.
_HELD_WORDS = 160  # Of a thread's 255 registers.
_MULTIPROCESSOR_WORDS = 48 << 10  # Of its 64 Ki registers.
_THREADS = 128
_SUMMING_THREADS = 256  # Each block stores its own totals of the columns, so they should be few.
_SUMMING_BLOCKS = 2  # For each multiprocessor, if its registers hold them.
_STAGED_WORDS = 10 << 10  # Of shared memory.
_LONGEST_SUM = 4096  # More additions in one thread pile up rounding errors.


def _width(views: Sequence[View]) -> int:
    """The widest vectors that every operand moves in one piece."""
    whole = [v for v in views if v.strides[-1] and any(v.strides[:-1]) and v.dtype != "bool"]
    itemsize = min((ITEMSIZE[view.dtype] for view in whole), default=4)
    width = math.gcd(views[0].shape[-1], _MAX_WIDTH, VECTOR_BYTES // itemsize)
    while any(Access.of(view, view.strides, width) is Access.STRIDED for view in views):
        width //= 2
    return width


def _held_words(rows: Rows, operands: Sequence[RowOperand]) -> float:
    """About how many registers a column takes: its loads or what later stages need, and totals."""
    reads = operands[: len(rows.reads)]
    stages = Stages(reads, rows.body)
    loaded = sum(ITEMSIZE[x.dtype] for x in reads if x.varies_by_row and x.varies_by_column)
    held = sum(max(ITEMSIZE[stages.dtypes[i]], 4) for i in stages.held)
    return max(loaded, held, 4) / 4 + sum(bool(result.reducer) for result in rows.results)


def _layout(rows: Rows, operands: Sequence[RowOperand], card: Card) -> RowLayout | None:
    """The fewest lanes whose registers hold a row, as those of one warp meet without a barrier."""
    *outer, length = rows.shape
    width, words = _width((*rows.reads, *rows.writes)), _held_words(rows, operands)
    vectors, sums_columns = length // width, any(result.reducer for result in rows.results)
    # A few long rows are spread wider, to keep more of the card busy.
    wanted = min(vectors, max(WARP, _THREADS * card.multiprocessors // math.prod(outer)))
    lanes = min(1 << (wanted - 1).bit_length(), _MAX_LANES)
    while lanes <= _MAX_LANES:
        slots = max((_SUMMING_THREADS if sums_columns else _THREADS) // lanes, 1)
        layout = RowLayout(slots, lanes, ceil_div(vectors, lanes), width)
        items = layout.chunks * width
        room = min(_HELD_WORDS, _MULTIPROCESSOR_WORDS // layout.threads)
        is_staged = not sums_columns or items * layout.threads <= _STAGED_WORDS
        if items <= _MAX_ITEMS and items * words <= room and is_staged:
            return layout
        lanes *= 2
    return None


def expand_rows(rows: Rows, card: Card) -> list[Step] | None:
    (*outer, length), views = rows.shape, (*rows.reads, *rows.writes)
    count = math.prod(outer)
    columns = {i: result.reducer for i, result in enumerate(rows.results) if result.reducer}
    is_summable = all(rows.writes[i].dtype == "float32" for i in columns)
    if not card.allows(FAST_PATH) or count >= INDEX_LIMIT or not is_summable:
        return None
    operands = tuple(RowOperand(v.dtype, any(v.strides[:-1]), bool(v.strides[-1])) for v in views)
    if (layout := _layout(rows, operands, card)) is None:
        return None

    blocks, writes, after = ceil_div(count, layout.slots), list(rows.writes), []
    if columns:
        held = layout.threads * layout.chunks * layout.width * _held_words(rows, operands)
        resident = min(int(_MULTIPROCESSOR_WORDS / held), _SUMMING_BLOCKS)
        turns = min(ceil_div(blocks, resident * card.multiprocessors), _LONGEST_SUM)
        shape = ceil_div(blocks, turns), length
        blocks, parts = shape[0], tuple(View.fresh(shape, "float32") for _ in columns)
        totals = tuple(writes[i].restride(shape, (0, writes[i].strides[-1])) for i in columns)
        results = tuple(Result(i, reducer) for i, reducer in enumerate(columns.values()))
        after = [Loop(parts, totals, shape, (), results)]
        for i, part in zip(columns, parts):
            writes[i] = part
    strides = [stride for view in views for stride in view.strides]
    words = RowArgs(rows=count, length=length, sizes=outer, strides=strides).words()
    kernel = row_kernel(operands, rows.body, rows.results, len(outer), layout)
    trial = Trial(FAST_PATH, "lone" if count == 1 else "long" if layout.spans_warps else "short")
    return [Launch(rows.reads, tuple(writes), kernel, words, blocks, trial=trial), *after]
