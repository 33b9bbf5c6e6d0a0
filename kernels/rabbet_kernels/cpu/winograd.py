"""Launches of Winograd's kernels, which winograd.h explains, and when to use them."""

from typing import NamedTuple

from rabbet_kernels.common.expansion import ceil_div, contiguous
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu.launch import Partition, divide_evenly
from rabbet_kernels.cpu.library import Library
from rabbet_kernels.cpu.products import TILE_ROWS
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import HALVES, ITEMSIZE, LONG_SUM, Shape, compute_dtype
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Step

_CHANNELS = range(16, 1025)  # The fewest fill the widest vector.
# A sum over more leaves room for so few tiles in a block that the weights come too slowly.
_MAX_CHANNELS_TO_CONVOLVE = 512
_MAX_CHANNELS_TO_CORRELATE = 256  # Past this, blocks are too short to repay loading their sums.
_MIN_TILES = 96  # Fewer do not repay transforming the kernel.
_MIN_TILES_IF_PREPARED = 16  # Fewer do not repay reading 16 planes of weights in place of 9.
MAX_BLOCK_TILES = 48
# Up to so many channels, so many tiles a block. Its 16 planes should stay in the L2 cache.
_BLOCKS = ((64, MAX_BLOCK_TILES), (256, 28), (512, 18))
_PLANES = 16
_TASKS_PER_THREAD, _TASK_PRODUCTS = 8, 1 << 17
_MAX_PARTS, _MAX_PARTIAL_ELEMENTS, _COLUMNS_PER_TASK = 16, 1 << 19, 64


class ImageShape(NamedTuple):
    height: int
    width: int
    channels: int


class WinogradGeometry(Struct):
    x: ImageShape
    y: ImageShape
    # The padding.
    top: int
    left: int
    # The tiles of an image, and of the batch.
    down: int
    across: int
    tiles: int
    per_block: int
    # The filters are taken a panel at a time.
    panel_width: int
    panels: int
    weight_rows: int  # The channels, and room for a last tile of the microkernel to overhang.


class WinogradConvolveArgs(Struct):
    geometry: WinogradGeometry
    tiles: Partition
    panels: Partition
    # Of the kernel, whose filters are contiguous.
    row_stride: int
    column_stride: int
    channel_stride: int


class WinogradCorrelateArgs(Struct):
    geometry: WinogradGeometry
    parts: int
    tiles_per_part: int
    panels_per_task: int


LIBRARY = Library(
    ("winograd_convolve.c", "winograd_correlate.c"),
    {
        "winograd_transform_kernel": WinogradConvolveArgs,
        "winograd_convolve": WinogradConvolveArgs,
        "winograd_correlate": WinogradCorrelateArgs,
        "winograd_restore_kernel": WinogradCorrelateArgs,
    },
    {"TILE_ROWS": TILE_ROWS, "MAX_CHANNELS": _CHANNELS[-1], "MAX_BLOCK_TILES": MAX_BLOCK_TILES},
    ("float32", *HALVES),
)


def _tiles(y: Shape) -> tuple[int, int]:
    return ceil_div(y[1], 2), ceil_div(y[2], 2)


def repays_transform(call: Call, tiles: int) -> bool:
    is_prepared = 1 in call.invariant and call.op != "conv_kernel_grad"
    return tiles >= (_MIN_TILES_IF_PREPARED if is_prepared else _MIN_TILES)


def suits(call: Call) -> bool:
    window, (first, second), (out,) = call.params["window"], call.reads, call.writes
    if [(span.size, span.stride, span.dilation) for span in window] != [(3, 1, 1)] * 2:
        return False
    is_correlation = call.op == "conv_kernel_grad"
    channels, filters = (out if is_correlation else second).shape[-2:]
    y = second if is_correlation else out
    down, across = _tiles(y.shape)
    most_channels = _MAX_CHANNELS_TO_CORRELATE if is_correlation else _MAX_CHANNELS_TO_CONVOLVE
    return (
        (compute_dtype(first.dtype), call.params["groups"]) == ("float32", 1)
        and channels in _CHANNELS
        and filters in _CHANNELS
        and first.shape[-1] <= most_channels
        and repays_transform(call, y.shape[0] * down * across)
        # Tiles that hang over the edge of a tiny image waste what the others save.
        and _PLANES * down * across < 0.8 * 9 * y.shape[1] * y.shape[2]
    )


def panel_width(target: Target, filters: int) -> int:
    """A panel wider than the filters would use only some of the cache's sets."""
    widest = target.tile_vectors * target.vector_bytes // ITEMSIZE["float32"]
    return min(widest, 1 << (filters - 1).bit_length())


def stored_width(target: Target, filters: int) -> int:
    """Of the panels that the transform writes."""
    return min(panel_width(target, filters), target.panel_bytes // ITEMSIZE["float32"])


def as_transformed(target: Target, kernel: View, steps: list[Step]) -> View:
    """The kernel for the transform to read. Its last vector of filters overlaps the one before.
    Where a CPU with other vectors may run the transform, a copy spells that out."""
    *outer, filters = kernel.shape
    width, lanes = stored_width(target, filters), target.vector_bytes // ITEMSIZE["float32"]
    if not target.shared_panel_bytes or filters % width == 0:
        return kernel
    last, whole = len(outer), filters // lanes * lanes
    copy = View.fresh((*outer, ceil_div(filters, width) * width), kernel.dtype)
    rest = (*outer, (copy.shape[-1] - whole) // lanes, lanes)
    steps += [
        Loop.copy(kernel.narrow(last, 0, whole), copy.narrow(last, 0, whole)),
        Loop.copy(
            kernel.restride(rest, (*kernel.strides[:-1], 0, 1), shift=filters - lanes),
            copy.restride(rest, (*copy.strides[:-1], lanes, 1), shift=whole),
        ),
    ]
    return copy


def share_panels(target: Target, geometry: WinogradGeometry, threads: int) -> Partition:
    """Among a block's threads. If a last vector overlaps another panel, one thread takes all."""
    is_aligned = geometry.y.channels * ITEMSIZE["float32"] % target.vector_bytes == 0
    return divide_evenly(geometry.panels, max(threads, 1) if is_aligned else 1)


def _geometry(
    target: Target, x: Shape, y: Shape, pads: list[int], width: int = 0
) -> WinogradGeometry:
    (top, left), (down, across), channels, filters = pads, _tiles(y), x[3], y[3]
    width = width or panel_width(target, filters)
    return WinogradGeometry(
        x=ImageShape(*x[1:]),
        y=ImageShape(*y[1:]),
        top=top,
        left=left,
        down=down,
        across=across,
        tiles=y[0] * down * across,
        per_block=next(tiles for most, tiles in _BLOCKS if channels <= most),
        panel_width=width,
        panels=ceil_div(filters, width),
        weight_rows=channels + TILE_ROWS - 1,
    )


def _transformed_kernel_shape(geometry: WinogradGeometry) -> Shape:
    return geometry.panels, _PLANES, geometry.weight_rows, geometry.panel_width


def _convolve_args(
    target: Target, geometry: WinogradGeometry, kernel: View
) -> WinogradConvolveArgs:
    """Gives each thread as many tasks, in blocks of one size. Neither affects a sum."""
    tiles, (channels, filters) = geometry.tiles, kernel.shape[2:]
    blocks = ceil_div(tiles, geometry.per_block)
    threads = min(target.threads, ceil_div(tiles * _PLANES * channels * filters, _TASK_PRODUCTS))
    panels = share_panels(target, geometry, threads // blocks)
    sharers = ceil_div(threads, panels.pieces)
    shares = divide_evenly(tiles, sharers * min(ceil_div(blocks, sharers), _TASKS_PER_THREAD))
    geometry.per_block = divide_evenly(shares.size, ceil_div(shares.size, geometry.per_block)).size
    return WinogradConvolveArgs(
        geometry=geometry,
        tiles=shares,
        panels=panels,
        row_stride=kernel.strides[0],
        column_stride=kernel.strides[1],
        channel_stride=kernel.strides[2],
    )


def _transform(target: Target, kernel: View) -> Step:
    """It is the same for every image and batch, so their traces can share what it writes."""
    x, y = ((1, 1, 1, channels) for channels in kernel.shape[2:])
    geometry = _geometry(target, x, y, [1, 1], stored_width(target, y[3]))
    is_uneven = View.fresh((geometry.panels,), "int32")
    writes = View.fresh(_transformed_kernel_shape(geometry), "float32"), is_uneven
    args, name = _convolve_args(target, geometry, kernel), "winograd_transform_kernel"
    return LIBRARY.launch(target, name, kernel.dtype, (kernel,), writes, args, geometry.panels)


def _convolve(target: Target, x: View, kernel: View, y: View, pads: list[int]) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous([x], steps)
    if kernel.strides[-1] != 1:
        (kernel,) = contiguous([kernel], steps)
    transform = _transform(target, as_transformed(target, kernel, steps))
    args = _convolve_args(target, _geometry(target, x.shape, y.shape, pads), kernel)
    reads, tasks = (x, kernel, *transform.writes), args.tiles.pieces * args.panels.pieces
    launch = LIBRARY.launch(
        target, "winograd_convolve", y.dtype, reads, (y,), args, tasks, result_columns=y.shape[-1]
    )
    return [*steps, transform, launch]


def conv(target: Target, call: Call) -> list[Step]:
    pads = [span.low for span in call.params["window"]]
    return _convolve(target, call.reads[0], call.reads[1], call.writes[0], pads)


def conv_input_grad(target: Target, call: Call) -> list[Step]:
    (grad, kernel), backward = call.reads, range(2, -1, -1)
    turned = kernel.slice([backward, backward, *map(range, kernel.shape[2:])])
    pads = [2 - span.low for span in call.params["window"]]
    return _convolve(target, grad, turned.transpose((0, 1, 3, 2)), call.writes[0], pads)


def conv_kernel_grad(target: Target, call: Call) -> list[Step]:
    steps: list[Step] = []
    (x, grad), (out,) = contiguous(call.reads, steps), call.writes
    geometry = _geometry(target, x.shape, grad.shape, [s.low for s in call.params["window"]])
    # As in every sum, the parts follow from the shape alone.
    most = min(_MAX_PARTIAL_ELEMENTS // (2 * out.size), geometry.tiles // _MIN_TILES, _MAX_PARTS)
    per_part = ceil_div(geometry.tiles, 1 << max(most, 1).bit_length() - 1)
    per_part = min(per_part, LONG_SUM * geometry.per_block)
    parts = ceil_div(geometry.tiles, per_part)
    panels_per_task = _COLUMNS_PER_TASK // geometry.panel_width
    args = WinogradCorrelateArgs(
        geometry=geometry, parts=parts, tiles_per_part=per_part, panels_per_task=panels_per_task
    )
    is_direct = View.fresh((parts, geometry.panels), "int32")
    partials = View.fresh((parts, *_transformed_kernel_shape(geometry)), "float32"), is_direct
    tasks = parts * ceil_div(geometry.panels, panels_per_task)
    restoring = ceil_div(geometry.x.channels, TILE_ROWS)
    return [
        *steps,
        LIBRARY.launch(target, "winograd_correlate", x.dtype, (x, grad), partials, args, tasks),
        LIBRARY.launch(
            target, "winograd_restore_kernel", x.dtype, partials, (out,), args, restoring
        ),
    ]


PASSES = {"conv": conv, "conv_input_grad": conv_input_grad, "conv_kernel_grad": conv_kernel_grad}
