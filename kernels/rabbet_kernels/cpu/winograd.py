"""Launches of winograd.c, and the choice of when to use it."""

from rabbet_kernels.common.expansion import ceil_div, contiguous
from rabbet_kernels.cpu.contraction import Contractor
from rabbet_kernels.cpu.launch import Launch, library_kernel
from rabbet_kernels.ir.dtypes import LONG_SUM
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Step

# The fewest fill the widest vector. With the most, a block of tiles still fits the scratch.
_CHANNELS = range(16, 1025)
_MAX_CHANNELS_TO_CORRELATE = 256  # Past this, blocks are too short to repay loading their sums.
_MIN_TILES = 96  # Fewer do not repay transforming the kernel.
# Up to so many channels, so many tiles a block. Its 16 planes should stay in the L2 cache.
_BLOCKS = ((64, 48), (256, 24), (512, 18), (1024, 6))
_ROWS = 6
_MAX_PARTS, _MAX_PARTIAL_ELEMENTS, _COLUMNS_PER_TASK = 16, 1 << 19, 64


def _tiles(y: View) -> tuple[int, int]:
    return ceil_div(y.shape[1], 2), ceil_div(y.shape[2], 2)


def suits(call: Call) -> bool:
    window, (first, second), (out,) = call.params["window"], call.reads, call.writes
    if [(span.size, span.stride, span.dilation) for span in window] != [(3, 1, 1)] * 2:
        return False
    is_correlation = call.op == "conv_kernel_grad"
    channels, filters = (out if is_correlation else second).shape[-2:]
    y = second if is_correlation else out
    down, across = _tiles(y)
    return (
        (first.dtype, call.params["groups"]) == ("float32", 1)
        and channels in _CHANNELS
        and filters in _CHANNELS
        and not (is_correlation and channels > _MAX_CHANNELS_TO_CORRELATE)
        and y.shape[0] * down * across >= _MIN_TILES
        # Tiles that hang over the edge of a tiny image waste what the others save.
        and 16 * down * across < 0.8 * 9 * y.shape[1] * y.shape[2]
    )


class _Layout:
    def __init__(
        self, contractor: Contractor, x: View, kernel: View, y: View, pads: list[int]
    ) -> None:
        self._vectors = contractor.vector_registers // 8
        widest = self._vectors * contractor.vector_bytes // 4
        # A panel wider than the filters would use only some of the cache's sets.
        self.panel = min(widest, 1 << (y.shape[3] - 1).bit_length())
        self.panels, self.rows = ceil_div(y.shape[3], self.panel), ceil_div(x.shape[3], _ROWS)
        self.weights = (self.panels, 16, x.shape[3] + _ROWS - 1, self.panel)
        down, across = _tiles(y)
        self.tiles = y.shape[0] * down * across
        self._words = [*x.shape[1:], *y.shape[1:], *pads, down, across, self.tiles]
        self._kernel_strides = kernel.strides
        self.block = next(tiles for most, tiles in _BLOCKS if x.shape[3] <= most)

    def launch(
        self,
        name: str,
        reads: tuple[View, ...],
        writes: tuple[View, ...],
        tasks: int,
        *per_task: int,
    ) -> Launch:
        """`per_task` is the tiles and the panels."""
        tiles, panels = per_task or (0, 0)
        args = [*self._words, tiles, self.block, self.panel, self.panels, panels, self.weights[2]]
        macros = {"TILE_VECTORS": self._vectors, "MAX_CHANNELS": _CHANNELS[-1]}
        kernel = library_kernel("winograd.c", name, "float32", **macros, MAX_BLOCK=_BLOCKS[0][1])
        return Launch(reads, writes, kernel, [*args, *self._kernel_strides], tasks)


def _convolve(
    contractor: Contractor, x: View, kernel: View, y: View, pads: list[int]
) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous([x], steps)
    if kernel.strides[-1] != 1:
        (kernel,) = contiguous([kernel], steps)
    layout = _Layout(contractor, x, kernel, y, pads)
    prepared = View.fresh(layout.weights, "float32"), View.fresh((layout.panels,), "int32")
    per_task = ceil_div(ceil_div(layout.tiles, 8 * contractor.threads), layout.block) * layout.block
    tasks = ceil_div(layout.tiles, per_task)
    return [
        *steps,
        layout.launch("transform_kernel", (kernel,), prepared, layout.panels),
        layout.launch("convolve", (x, kernel, *prepared), (y,), tasks, per_task, 0),
    ]


def conv(contractor: Contractor, call: Call) -> list[Step]:
    pads = [span.low for span in call.params["window"]]
    return _convolve(contractor, call.reads[0], call.reads[1], call.writes[0], pads)


def conv_input_grad(contractor: Contractor, call: Call) -> list[Step]:
    (grad, kernel), backward = call.reads, range(2, -1, -1)
    turned = kernel.slice([backward, backward, *map(range, kernel.shape[2:])])
    pads = [2 - span.low for span in call.params["window"]]
    return _convolve(contractor, grad, turned.transpose((0, 1, 3, 2)), call.writes[0], pads)


def conv_kernel_grad(contractor: Contractor, call: Call) -> list[Step]:
    steps: list[Step] = []
    (x, grad), (out,) = contiguous(call.reads, steps), call.writes
    layout = _Layout(contractor, x, out, grad, [span.low for span in call.params["window"]])
    # As in every sum, the parts follow from the shape alone.
    most = min(_MAX_PARTIAL_ELEMENTS // (2 * out.size), layout.tiles // _MIN_TILES, _MAX_PARTS)
    per_task = ceil_div(layout.tiles, 1 << max(most, 1).bit_length() - 1)
    per_task = min(per_task, LONG_SUM * layout.block)
    parts = ceil_div(layout.tiles, per_task)
    panels = _COLUMNS_PER_TASK // layout.panel
    is_direct = View.fresh((parts, layout.panels), "int32")
    partials = View.fresh((parts, *layout.weights), "float32"), is_direct
    tasks = parts * ceil_div(layout.panels, panels)
    return [
        *steps,
        layout.launch("correlate", (x, grad), partials, tasks, per_task, panels),
        layout.launch("restore_kernel", partials, (out,), layout.rows, per_task, panels),
    ]
