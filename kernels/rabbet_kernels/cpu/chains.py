"""Joins a product to the depthwise convolution that alone reads it, as one launch of chain.c."""

import collections

import numpy as np

from rabbet_kernels.common.expansion import ceil_div
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu import stages
from rabbet_kernels.cpu.contraction import LATENESS, MAX_DEPTH_BLOCK, ContractArgs, PanelStrides
from rabbet_kernels.cpu.depthwise import DepthwiseArgs, DepthwiseSpan, Direction
from rabbet_kernels.cpu.launch import Launch, Operand, Partition, divide_evenly
from rabbet_kernels.cpu.library import Library
from rabbet_kernels.cpu.products import TILE_ROWS, ProductIndex
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import ITEMSIZE
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Step, Work

_DTYPE = "float32"
# What a thread's scratch holds for one step.
_MAX_BETWEEN, _MAX_STEP_PIXELS, _MAX_TAPS = 1 << 17, 1 << 13, 49
_MIN_PIXELS = 8 * TILE_ROWS  # Smaller images leave tiles half empty, and are mostly border.
_ROWS_PER_SHARED_LINE = 4  # With fewer, two bands of one image repeat too much of its product.
_NO_SPAN = DepthwiseSpan(pixels=1, sources=1, size=1, stride=1, dilation=1, low=0)


class ChainArgs(Struct):
    row: ProductIndex
    depth: ProductIndex
    b_panels: PanelStrides
    epilogue_length: int  # Of the product's, in operands.
    channels: int
    column_blocks: Partition  # Of the channels, in whole panels.
    height: DepthwiseSpan
    width: DepthwiseSpan
    # The strides of the image between, in the scratch.
    line: int
    pixel: int
    bands: Partition  # Of an image's rows.
    step_rows: int


LIBRARY = Library(
    ("chain.c",),
    {"chain": ChainArgs},
    {
        "TILE_ROWS": TILE_ROWS,
        "MAX_BETWEEN": _MAX_BETWEEN,
        "MAX_STEP_PIXELS": _MAX_STEP_PIXELS,
        "MAX_DEPTH_BLOCK": MAX_DEPTH_BLOCK,
        "MAX_CHAINED_TAPS": _MAX_TAPS,
        **stages.CONSTANTS,
    },
)


def _sources_for(span: DepthwiseSpan, pixels: int) -> int:
    return (pixels - 1) * span.stride + (span.size - 1) * span.dilation + 1


def _shared_lines(height: DepthwiseSpan) -> int:
    """Those that two rows in succession both read."""
    return _sources_for(height, 1) - height.stride


def _bands(height: DepthwiseSpan, tasks_per_band: int, threads: int) -> Partition:
    """More bands share the work out better, but two neighbours both make the lines between them."""

    def duration(bands: Partition) -> float:
        rounds = ceil_div(tasks_per_band * bands.pieces, threads) + LATENESS
        return rounds * min(_sources_for(height, bands.size), height.sources)

    counts = 1, threads, 2 * threads, 4 * threads
    return min((divide_evenly(height.pixels, count) for count in counts), key=duration)


def _step_rows(target: Target, height: DepthwiseSpan, line: int, pixel: int) -> int:
    """As many as fill a part of the L2 cache, or 0 if the scratch is too small.

    A step moves the lines that it shares with the next. So it must make as many new ones, and had
    better make three times as many.
    """

    def within(elements: int) -> int:
        return (elements // line - _sources_for(height, 1)) // height.stride + 1

    fewest = min(max(ceil_div(_shared_lines(height), height.stride), 1), height.pixels)
    most = within(min(_MAX_BETWEEN, _MAX_STEP_PIXELS * pixel))
    cached = within(target.l2_bytes // 8 // ITEMSIZE[_DTYPE])
    return min(max(cached, 3 * fewest), most) if most >= fewest else 0


def _epilogue_in_scratch(product: Launch, pixel: int) -> tuple[Operand, ...] | None:
    """None unless all else that the product's epilogue reads is the same for each pixel."""
    if not product.epilogue:
        return (None,)
    function, stage_list, bytecode, *operands, _ = product.epilogue
    between = product.writes[0].buffer
    others = [x if isinstance(x, View) and x.buffer is not between else None for x in operands]
    if any(view.strides[0] for view in others if view is not None):
        return None
    row_strides = np.array([pixel if view is None else 0 for view in others], np.int64)
    return function, stage_list, bytecode, *others, View.of_constant(row_strides)


def _chain(target: Target, first: Launch, second: Launch) -> Launch | None:
    product, windows = first.struct, second.struct
    if not isinstance(product, ContractArgs) or not isinstance(windows, DepthwiseArgs):
        return None
    factors = first.operands[: max(len(product.row.pieces), 1) + 1]
    _, weights, result, *_ = second.operands
    height, width, channels = windows.height, windows.width, windows.channels
    if height == _NO_SPAN:  # A sequence is cut into bands along its length.
        height, width = width, height
    is_one_block = product.depth_block == product.depth.size and product.b_panels.panel
    is_whole_image = all(view.is_whole_buffer for view in (*first.writes, second.reads[0]))
    if not (
        is_one_block
        and is_whole_image
        and not product.depth.pieces
        and product.batch.size == len(first.writes) == 1
        and product.columns == product.result_columns == channels
        and {first.reads[0].dtype, second.reads[0].dtype} == {_DTYPE}
        and (windows.direction, windows.depth) == (Direction.FORWARD, _NO_SPAN)
        and height.size * width.size <= _MAX_TAPS
        and height.sources * width.sources >= _MIN_PIXELS
    ):
        return None

    lanes = target.vector_bytes // ITEMSIZE[_DTYPE]
    pixel = lanes * min(ceil_div(channels, lanes), target.tile_vectors)
    line = pixel * max(_sources_for(width, width.pixels), width.low + width.sources)
    images, panels = second.reads[0].shape[0], ceil_div(channels, pixel)
    tasks_per_band = images * panels
    least_rows = _ROWS_PER_SHARED_LINE * max(_shared_lines(height), 1)
    if target.threads == 1 or (images == 1 and height.pixels >= target.threads * least_rows):
        # Each thread keeps its own rows from layer to layer, and its panels share lists of pixels.
        column_blocks = divide_evenly(channels, 1, pixel)
        bands = divide_evenly(height.pixels, target.threads)
    else:
        column_blocks = divide_evenly(channels, panels, pixel)
        bands = _bands(height, tasks_per_band, target.threads)
    epilogue = _epilogue_in_scratch(first, pixel)
    step_rows = _step_rows(target, height, line, pixel)
    can_share = tasks_per_band > 1 or height.pixels >= _ROWS_PER_SHARED_LINE * _shared_lines(height)
    if epilogue is None or not step_rows or not can_share:
        return None
    args = ChainArgs(
        row=product.row,
        depth=product.depth,
        b_panels=product.b_panels,
        epilogue_length=len(epilogue),
        channels=channels,
        column_blocks=column_blocks,
        height=height,
        width=width,
        line=line,
        pixel=pixel,
        bands=bands,
        step_rows=divide_evenly(bands.size, ceil_div(bands.size, step_rows)).size,
    )
    reads, tasks = (*first.reads, *second.reads[1:]), images * column_blocks.pieces * bands.pieces
    launch = LIBRARY.launch(target, "chain", _DTYPE, reads, second.writes, args, tasks)
    contract_panel = first.kernel._replace(name="contract_any_panel")
    launch.own_operands = *factors, weights, result, contract_panel, *epilogue
    launch.epilogue = second.epilogue
    return launch


def chain_launches(target: Target, steps: list[Step]) -> list[Step]:
    """Each chain takes the place of its depthwise convolution."""
    readers = collections.Counter(view.buffer for step in steps for view in step.reads)
    writers = {view.buffer: step for step in steps for view in step.writes}
    replaced: dict[Step, Step | None] = {}
    works: dict[Work | None, Work] = {}
    for second in steps:
        if not isinstance(second, Launch) or not second.reads:
            continue
        between = second.reads[0].buffer
        first = writers.get(between) if readers[between] == 1 else None
        if isinstance(first, Launch) and (chain := _chain(target, first, second)):
            replaced |= {first: None, second: chain}
            if (one := first.work) and (other := second.work):
                nbytes = one.nbytes + other.nbytes - 2 * between.nbytes
                chain.work = Work(one.layer, one.kernel, one.flops + other.flops, nbytes)
                works[one] = works[other] = chain.work
    for step in steps:  # Such as those that pad the input or pack the weights.
        step.work = works.get(step.work, step.work)
    return [new for step in steps if (new := replaced.get(step, step))]
