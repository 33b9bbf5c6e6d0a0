"""The windows of a convolution, as views. Some of them reach into a border of zeros.

A window that lies inside the input is read in place. The others are read from seams. A seam has the
input's last few pixels along one axis, then zeros, and then its first few, with the input's own
strides. So each tap lies equally far from its window's start, wherever the window lies.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rabbet_kernels.common.expansion import by_group
from rabbet_kernels.common.product import Piece, Rectangle
from rabbet_kernels.cpu.target import LINE_FLOATS
from rabbet_kernels.ir.memory import View, row_major_strides
from rabbet_kernels.ir.plan import Loop, Step
from rabbet_kernels.ir.window import Span, Window

_MOST_IN_SEAMS = 1 / 3  # As a share of the input. With more, one padded copy is as quick.


class Border(NamedTuple):
    """The zeros at the ends of one axis, and how many real pixels a window beside them can read."""

    low: int
    high: int
    reach: int

    @staticmethod
    def around(spans: Sequence[Span]) -> "Border":
        needs = [(span.low, span.high, (span.size - 1) * span.dilation) for span in spans]
        return Border(*map(max, zip((0, 0, 0), *needs)))

    @property
    def seam_length(self) -> int:
        return max(self.low, self.high) + self.reach * (bool(self.low) + bool(self.high))


def borders_of(window: Window) -> list[Border]:
    return [Border.around([span]) for span in window]


class Seam(NamedTuple):
    """Views that stand in for the input, at and beyond each end of one axis."""

    at_start: View
    at_end: View


class Bordered(NamedTuple):
    """An input with its zeros. With no seams, `inside` may be read beyond its ends."""

    inside: View
    seams: dict[int, Seam]

    def windows(self, window: Window, groups: int) -> tuple[View, tuple[Piece, ...]]:
        """As `windows_of`, and the pieces that are read in their place, if there are seams."""
        whole, pieces = windows_of(self.inside, window, groups), []
        pixels = [range(span.output) for span in window]
        for axis in sorted(self.seams, reverse=True):  # The last axis's seam has the corners.
            before, inside, after = _zones(window[axis])
            for source, zone in zip(self.seams[axis], (before, after)):
                pixels[axis] = zone
                if all(pixels):
                    pieces.append(_piece(windows_of(source, window, groups), pixels))
            pixels[axis] = inside
        if pieces and all(pixels):
            pieces.append(_piece(whole, pixels))
        return whole, tuple(pieces)


def windows_of(x: View, window: Window, groups: int) -> View:
    """As (groups, batch, *outputs, *taps, channels). With pads, they reach beyond `x`."""
    spans = list(zip(window, x.strides[1:]))
    windows = x.restride(
        (x.shape[0], *(s.output for s in window), *(s.size for s in window), x.shape[-1]),
        (
            x.strides[0],
            *(span.stride * stride for span, stride in spans),
            *(span.dilation * stride for span, stride in spans),
            x.strides[-1],
        ),
        shift=-sum(span.low * stride for span, stride in spans),
    )
    return by_group(windows, groups)


def _zones(span: Span) -> tuple[range, range, range]:
    """The outputs whose windows start before the input, lie inside it, and end after it."""
    start = min(span.outputs_reached(0).start, span.output)
    end = max(span.outputs_reached(span.size - 1).stop, start)
    return range(start), range(start, end), range(end, span.output)


def _piece(windows: View, pixels: Sequence[range]) -> Piece:
    axes = slice(2, 2 + len(pixels))
    height, width = (1, *windows.shape[axes])[-2:]
    line_stride, pixel_stride = (0, *windows.strides[axes])[-2:]
    lines, columns = (range(1), *pixels)[-2:]
    place = Rectangle(
        first=lines.start * width + columns.start,
        lines=len(lines),
        length=len(columns),
        line_pixels=width,
        image_pixels=height * width,
        image_stride=windows.strides[1],
        line_stride=line_stride,
        pixel_stride=pixel_stride,
    )
    for axis, zone in enumerate(pixels, start=2):
        windows = windows.narrow(axis, zone.start, len(zone))
    return Piece(place, windows)


def padded(x: View, borders: Sequence[Border], steps: list[Step]) -> View:
    """A copy of `x` among zeros. The view keeps the origin of `x`, and may be read beyond it."""
    if not any(border.seam_length for border in borders):
        return x
    sizes = [low + size + high for size, (low, high, _) in zip(x.shape[1:], borders)]
    inside = View.fresh((x.shape[0], *sizes, x.shape[-1]), x.dtype)
    for axis, (low, high, _) in enumerate(borders, start=1):
        for start, size in ((0, low), (low + x.shape[axis], high)):
            steps.append(Loop.fill(inside.narrow(axis, start, size), 0))
        inside = inside.narrow(axis, low, x.shape[axis])
    steps.append(Loop.copy(x, inside))
    return inside


def _seam(x: View, borders: Sequence[Border], steps: list[Step]) -> Seam:
    """Along the last axis that has one of `borders`. It has the zeros of those before, too."""
    (*outer, border), axis = borders, len(borders)
    sizes = [low + size + high for size, (low, high, _) in zip(x.shape[1:], outer)]
    shape = (x.shape[0], *sizes, border.seam_length, *x.shape[axis + 1 :])
    image = shape[1] * x.strides[1]
    # A kernel may read a whole vector where it wants only some.
    room = View.fresh((x.shape[0] * image + 2 * LINE_FLOATS,), x.dtype)
    seam = room.restride(shape, (image, *x.strides[1:]))
    steps.append(Loop.fill(seam, 0))
    for i, (low, _, _) in enumerate(outer, start=1):
        seam = seam.narrow(i, low, x.shape[i])
    size, reach = x.shape[axis], border.reach
    at_start = seam.narrow(axis, border.seam_length - reach, size)
    at_end = seam.narrow(axis, reach - size, size)
    for zeros, to, first in ((border.low, at_start, 0), (border.high, at_end, size - reach)):
        if zeros and reach:
            steps.append(Loop.copy(x.narrow(axis, first, reach), to.narrow(axis, first, reach)))
    return Seam(at_start, at_end)


def bordered(x: View, borders: Sequence[Border], steps: list[Step]) -> Bordered:
    """In three dimensions, a seam with the strides of `x` has no room for its zeros."""
    share = sum(border.seam_length / max(size, 1) for border, size in zip(borders, x.shape[1:]))
    if len(borders) > 2 or share > _MOST_IN_SEAMS or not x.is_contiguous:
        return Bordered(padded(x, borders, steps), {})
    x = x.restride(x.shape, row_major_strides(x.shape))  # Also along an axis of size 1.
    axes = [axis for axis, border in enumerate(borders) if border.seam_length]
    return Bordered(x, {axis: _seam(x, borders[: axis + 1], steps) for axis in axes})
