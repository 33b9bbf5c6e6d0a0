"""What the kernels of windows.cu share: their arguments, and the width of indices and loads."""

import math
from collections.abc import Sequence

from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cuda.alignment import alignment
from rabbet_kernels.cuda.divisors import INDEX_LIMIT, Divisor
from rabbet_kernels.cuda.launch import Launch, Library
from rabbet_kernels.cuda.vectors import VECTOR_BYTES
from rabbet_kernels.ir.dtypes import ITEMSIZE, Shape
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.window import Window, in_three_dimensions

_MAX_LANES = 8


class Axis(Struct):
    input: int
    output: int
    taps: Divisor
    stride: Divisor
    dilation: int
    low: int
    places: Divisor  # What the threads share out along it: inputs, outputs or strips of either.


class WindowArgs(Struct):
    count: int  # Of places, over all images and channels.
    channels: int
    groups: Divisor  # For unfold and fold. Otherwise 1.
    vectors: Divisor  # In a group.
    z: Axis
    y: Axis
    x: Axis


class TapSumArgs(Struct):
    window: WindowArgs
    blocks: int
    part_size: int
    teams: int
    tile_vectors: Divisor
    tile_runs: Divisor
    vector_tiles: Divisor
    run_tiles: Divisor


_LIBRARY = Library("windows.cu", (WindowArgs, TapSumArgs))


def lanes_for(views: Sequence[View], channels: int) -> int:
    """The channels that a thread takes. All views have one dtype."""
    nbytes = math.gcd(VECTOR_BYTES, *map(alignment, views))
    return math.gcd(_MAX_LANES, channels, nbytes // ITEMSIZE[views[0].dtype])


def _index_type(window: Window, views: Sequence[View]) -> str:
    extents = (span.low + span.input + span.high + span.stride + span.dilation for span in window)
    # Half of the limit, since strips and tiles reach past the ends.
    return "unsigned" if max(*extents, *(v.size for v in views)) < INDEX_LIMIT // 2 else "u64"


def window_args(
    window: Window, places: Shape, lanes: int, count: int, groups: int = 1
) -> WindowArgs:
    """`places` is shaped as an image: the batch, the spatial axes and the channels."""
    z, y, x = (
        Axis(
            input=span.input,
            output=span.output,
            taps=Divisor.of(span.size),
            stride=Divisor.of(span.stride),
            dilation=span.dilation,
            low=span.low,
            places=Divisor.of(size),
        )
        for span, size in zip(in_three_dimensions(window), (1, 1, *places[1:-1])[-3:])
    )
    return WindowArgs(
        count=count,
        channels=places[-1],
        groups=Divisor.of(groups),
        vectors=Divisor.of(places[-1] // groups // lanes),
        z=z,
        y=y,
        x=x,
    )


def launch(
    function: str,
    window: Window,
    reads: Sequence[View],
    out: View,
    args: Struct,
    threads: int,
    constants: Sequence[int],
) -> Launch:
    template = ", ".join(map(str, (_index_type(window, [*reads, out]), *constants)))
    return _LIBRARY.launch(f"{function}<{template}>", reads, [out], args, threads)


def slide(
    function: str,
    window: Window,
    reads: Sequence[View],
    out: View,
    lanes: int,
    *,
    places: Shape | None = None,
    constants: Sequence[int] = (),
) -> Launch:
    """A thread for each vector of `places`, which are the elements of `out` unless given."""
    places = places or out.shape
    args = window_args(window, places, lanes, math.prod(places) // lanes)
    return launch(function, window, reads, out, args, args.count, (lanes, *constants))
