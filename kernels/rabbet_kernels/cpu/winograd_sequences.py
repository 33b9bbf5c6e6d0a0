"""Launches of winograd_sequences.c, and when to use it."""

import math
from typing import NamedTuple

from rabbet_kernels.common.expansion import ceil_div, contiguous
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu import winograd
from rabbet_kernels.cpu.decoding import FLOAT_FORMATS, FORMAT_CONSTANTS, laid_out
from rabbet_kernels.cpu.launch import Partition, divide_evenly
from rabbet_kernels.cpu.library import Library
from rabbet_kernels.cpu.target import LINE_FLOATS, Target
from rabbet_kernels.cpu.winograd import WinogradGeometry
from rabbet_kernels.ir.dtypes import Shape, compute_dtype
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Step

_MIN_CHANNELS = 64  # With fewer, the transforms cost what they save.
_MIN_LENGTH = 8  # Below it, the tiles that overhang waste what the others save.
_MAX_DEPTH = 4096  # Taps times channels. More would leave room for too few tiles in a block.
_MAX_TILE = 7  # In outputs. The weights grow with a tile, and the gain hardly does.
# Weights take as long to fetch as to multiply by so many tiles. Past the L2 cache they take longer.
_TILES_PER_FETCH, _CACHED_WEIGHTS = (12, 24), 1 << 18
# A long tile's weights may be so many times the kernel's, or more if they are still within so many.
_MAX_GROWTH, _FEW_WEIGHTS = 3, 1 << 20
_BLOCK_FLOATS = 220 << 10  # Of its pixels, and what is made of them. It must fit the scratch.


class WinogradSequenceArgs(Struct):
    geometry: WinogradGeometry  # Of images that have one row.
    format: int  # Of the input and the output. The kernel is in float32.
    taps: int
    tile: int  # 2 for F(2, 3), and else the n of F(n, n).
    panels: Partition
    # Of the kernel, whose filters are contiguous.
    tap_stride: int
    channel_stride: int


LIBRARY = Library(
    ("winograd_sequences.c",),
    dict.fromkeys(("winograd_transform_taps", "winograd_sequences"), WinogradSequenceArgs),
    {**winograd.LIBRARY.constants, **FORMAT_CONSTANTS, "MAX_TILE": _MAX_TILE},
)


class _Form(NamedTuple):
    """A way to make a tile of outputs, counted in matrices of the size of one tap."""

    tile: int
    products: int
    weights: int  # Those that it reads.
    stored: int  # Those, and the taps as they are.

    @staticmethod
    def in_twos(taps: int) -> "_Form":
        planes = 4 * (taps // 3) + (0, 2, 3)[taps % 3]
        return _Form(2, planes, planes, taps + planes)

    @staticmethod
    def in_pairs(taps: int, tile: int) -> "_Form":
        weights = taps + taps // tile * math.comb(tile, 2)
        return _Form(tile, weights + taps % tile * (tile - 1), weights, weights)


def _cost(form: _Form, kernel: Shape, y: Shape) -> int:
    is_large = form.weights * kernel[1] * kernel[2] > _CACHED_WEIGHTS
    products = form.products * y[0] * ceil_div(y[1], form.tile)
    return max(products, form.weights * _TILES_PER_FETCH[is_large])


def _form_for(kernel: Shape, y: Shape) -> _Form:
    """One of two for each kernel, so that its many lengths and batches need few transforms."""
    taps, channels, filters = kernel
    most = max(_MAX_GROWTH * taps, _FEW_WEIGHTS // (channels * filters))
    forms = (_Form.in_pairs(taps, tile) for tile in range(3, _MAX_TILE + 1))
    pairs = min((f for f in forms if f.stored <= most), key=lambda f: f.products / f.tile)
    twos = _Form.in_twos(taps)  # It has less to add besides its products, so it wins a near tie.
    return pairs if _cost(pairs, kernel, y) < 0.92 * _cost(twos, kernel, y) else twos


def suits(call: Call) -> bool:
    (span, *others), x, y = call.params["window"], call.reads[0], call.writes[0]
    return (
        call.op in PASSES
        and not others
        and compute_dtype(x.dtype) == "float32"
        and call.params["groups"] == span.stride == span.dilation == 1
        and span.size >= 3
        and min(x.shape[-1], y.shape[-1]) >= _MIN_CHANNELS
        and span.size * x.shape[-1] <= _MAX_DEPTH
        and y.shape[1] >= _MIN_LENGTH
        and winograd.repays_transform(call, y.shape[0] * (y.shape[1] // 2))
    )


def _arguments(
    target: Target, kernel: View, form: _Form, x: View, y: View, low: int, width: int
) -> WinogradSequenceArgs:
    (taps, channels, filters), (batch, length, _), tile = kernel.shape, y.shape, form.tile
    across = ceil_div(length, tile)
    tiles = batch * across

    def floats_in(count: int) -> int:
        pixels = count * tile + (ceil_div(count, across) + 1) * (taps - 1)
        mixed = count * (form.products * channels + LINE_FLOATS) if tile == 2 else pixels * channels
        return pixels * channels + mixed

    # Blocks follow from the shape alone, since an outlier changes how all of one is summed.
    most = next(n for n in range(winograd.MAX_BLOCK_TILES, 0, -1) if floats_in(n) <= _BLOCK_FLOATS)
    blocks = divide_evenly(tiles, 2 * ceil_div(tiles, 2 * most) if tiles > most else 1)
    geometry = WinogradGeometry(
        x=winograd.ImageShape(1, *x.shape[1:]),
        y=winograd.ImageShape(1, length, filters),
        top=0,
        left=low,
        down=1,
        across=across,
        tiles=tiles,
        per_block=blocks.size,
        panel_width=width,
        panels=ceil_div(filters, width),
        weight_rows=form.stored * channels,
    )
    return WinogradSequenceArgs(
        geometry=geometry,
        format=FLOAT_FORMATS[x.dtype].value,
        taps=taps,
        tile=tile,
        panels=winograd.share_panels(target, geometry, target.threads // blocks.pieces),
        tap_stride=kernel.strides[0],
        channel_stride=kernel.strides[1],
    )


def _transform(target: Target, kernel: View, form: _Form) -> Step:
    """It is the same for every length and batch, so their traces can share what it writes."""
    x, y = (View.fresh((1, 1, channels), kernel.dtype) for channels in kernel.shape[1:])
    args = _arguments(target, kernel, form, x, y, 0, winograd.stored_width(target, y.shape[-1]))
    panels, rows, width = args.geometry.panels, args.geometry.weight_rows, args.geometry.panel_width
    writes = View.fresh((panels, rows, width), kernel.dtype), View.fresh((panels,), "int32")
    return LIBRARY.launch(
        target, "winograd_transform_taps", x.dtype, (kernel,), writes, args, panels
    )


def _convolve(target: Target, x: View, kernel: View, y: View, low: int) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous([x], steps)
    kernel = laid_out(kernel, -1, steps, "float32")
    form = _form_for(kernel.shape, y.shape)
    transform = _transform(target, winograd.as_transformed(target, kernel, steps), form)
    args = _arguments(target, kernel, form, x, y, low, winograd.panel_width(target, y.shape[-1]))
    blocks = ceil_div(args.geometry.tiles, args.geometry.per_block)
    reads, tasks = (x, *transform.writes), blocks * args.panels.pieces
    launch = LIBRARY.launch(
        target,
        "winograd_sequences",
        "float32",
        reads,
        (y,),
        args,
        tasks,
        result_columns=y.shape[-1],
    )
    return [*steps, transform, launch]


def conv(target: Target, call: Call) -> list[Step]:
    (x, kernel), (span,) = call.reads, call.params["window"]
    return _convolve(target, x, kernel, call.writes[0], span.low)


def conv_input_grad(target: Target, call: Call) -> list[Step]:
    (grad, kernel), (span,) = call.reads, call.params["window"]
    turned = kernel.slice([range(span.size - 1, -1, -1), *map(range, kernel.shape[1:])])
    low = span.size - 1 - span.low
    return _convolve(target, grad, turned.transpose((0, 2, 1)), call.writes[0], low)


PASSES = {"conv": conv, "conv_input_grad": conv_input_grad}
