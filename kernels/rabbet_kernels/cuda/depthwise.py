"""Depthwise convolution, which has too little arithmetic for a matrix product."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rabbet_kernels.common.expansion import ceil_div, combine_partials, contiguous, summed_wide
from rabbet_kernels.cuda.card import Card
from rabbet_kernels.cuda.divisors import Divisor
from rabbet_kernels.cuda.launch import BLOCK_THREADS, Launch
from rabbet_kernels.cuda.sliding import (
    TapSumArgs,
    lanes_for,
    launch,
    slide,
    window_args,
)
from rabbet_kernels.ir.dtypes import LONG_SUM, Shape, compute_dtype
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Step, Trial
from rabbet_kernels.ir.window import Window, tap_count

FAST_PATH = "depthwise_strips"
_STRIP_PIXELS = 4
_WIDTHS, _STRIDES = range(2, 8), (1, 2)
_TILE_VECTORS = 8  # 128 bytes, a line of the cache.
_BLOCKS_PER_MULTIPROCESSOR = 2


class Strip(NamedTuple):
    """A thread's neighbouring pixels along x, and the taps that it applies to them at once."""

    pixels: int = 1
    width: int = 1
    stride: int = 1


def _strip(window: Window, card: Card) -> Strip | None:
    x = window[-1]
    fits = x.size in _WIDTHS and x.stride in _STRIDES and x.dilation == 1
    return Strip(_STRIP_PIXELS, x.size, x.stride) if fits and card.allows(FAST_PATH) else None


def _in_strips(shape: Shape, strip: Strip, before: int = 0) -> Shape:
    return (*shape[:-2], ceil_div(before + shape[-2], strip.pixels), shape[-1])


def _even_tiles(size: int, most: int) -> tuple[int, int]:
    """The fewest tiles that cover `size`, and the size of each."""
    tiles = ceil_div(size, most)
    return tiles, ceil_div(size, tiles)


def _kernel_grad(
    window: Window, reads: Sequence[View], shape: Shape, lanes: int, strip: Strip, card: Card
) -> Launch:
    """Writes partial sums, of which there are only enough to fill the card."""
    places = _in_strips(reads[1].shape, strip)
    strips = math.prod(places[:-1])
    vector_tiles, tile_vectors = _even_tiles(shape[-1] // lanes, _TILE_VECTORS)
    runs = tap_count(window) // strip.width
    run_tiles, tile_runs = _even_tiles(runs, BLOCK_THREADS // tile_vectors)
    tiles, teams = vector_tiles * run_tiles, BLOCK_THREADS // (tile_vectors * tile_runs)
    wanted_parts = max(_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors // tiles, 1)
    part_size = teams * min(ceil_div(strips, teams * wanted_parts), LONG_SUM // strip.pixels)
    parts = ceil_div(strips, part_size)
    args = TapSumArgs(
        window=window_args(window, places, lanes, strips),
        blocks=parts * tiles,
        part_size=part_size,
        teams=teams,
        tile_vectors=Divisor.of(tile_vectors),
        tile_runs=Divisor.of(tile_runs),
        vector_tiles=Divisor.of(vector_tiles),
        run_tiles=Divisor.of(run_tiles),
    )
    partials = View.fresh((parts, *shape), compute_dtype(reads[0].dtype))
    threads, constants = args.blocks * BLOCK_THREADS, (lanes, *strip, BLOCK_THREADS)
    return launch("depthwise_conv_kernel_grad", window, reads, partials, args, threads, constants)


def convolve(call: Call, card: Card) -> list[Step]:
    steps: list[Step] = []
    reads, (out,), window = contiguous(call.reads, steps), call.writes, call.params["window"]
    lanes, strip = lanes_for([*reads, out], out.shape[-1]), _strip(window, card)
    after: list[Step] = []
    if call.op == "conv_kernel_grad":
        step = _kernel_grad(window, reads, out.shape, lanes, strip or Strip(), card)
        after = summed_wide(out, lambda total: [combine_partials(step.writes[0], total)])
    elif strip is None:
        step = slide(f"depthwise_{call.op}", window, reads, out, lanes)
    else:
        before = 0 if call.op == "conv" else window[-1].low % strip.stride
        function, places = f"depthwise_{call.op}_in_strips", _in_strips(out.shape, strip, before)
        step = slide(function, window, reads, out, lanes, places=places, constants=strip)
    if strip:
        step.trial = Trial(FAST_PATH, (out.dtype, lanes, strip.width, strip.stride))
    return [*steps, step, *after]
