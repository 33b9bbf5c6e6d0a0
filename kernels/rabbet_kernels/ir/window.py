"""Where a sliding window lies on its input, with every padding convention already resolved."""

import math
from typing import NamedTuple, TypeAlias

PATCH_FILTERS = 64  # A sparse convolution looks for nonzeros in so many filters at a time.


class Span(NamedTuple):
    """One spatial axis, with `low` and `high` cells of padding at its ends.

    Positions outside `range(input)` are padding. Kernels never work out a size of their own:
    they loop over `output`, which is also what the shape rule declares.
    """

    input: int
    output: int
    size: int
    stride: int
    dilation: int
    low: int
    high: int
    is_same: bool = False  # Whether the pads follow from the input's size, which export must know.

    @property
    def numbers(self) -> tuple[int, ...]:
        """As the kernels take them."""
        return self[:-1]

    def position(self, output: int, tap: int) -> int:
        return output * self.stride + tap * self.dilation - self.low

    def outputs_reached(self, tap: int) -> range:
        """The outputs at which `tap` lies on the input, not on padding."""
        shift = self.position(0, tap)
        last = min(self.output - 1, (self.input - 1 - shift) // self.stride)
        return range(max(0, -(shift // self.stride)), last + 1)

    def taps_inside(self, output: int) -> range:
        """The taps of `output` that lie on the input, not on padding."""
        shift = self.position(output, 0)
        last = min(self.size - 1, (self.input - 1 - shift) // self.dilation)
        return range(max(0, -(shift // self.dilation)), last + 1)


Window: TypeAlias = tuple[Span, ...]


_UNIT_SPAN = Span(input=1, output=1, size=1, stride=1, dilation=1, low=0, high=0)


def tap_count(window: Window) -> int:
    return math.prod(span.size for span in window)


def in_three_dimensions(window: Window) -> Window:
    return (_UNIT_SPAN, _UNIT_SPAN, *window)[-3:]
