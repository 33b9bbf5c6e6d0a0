"""Launches of pooling.c: pooling and its gradients."""

from rabbet_kernels.common.expansion import contiguous, widened
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu.launch import divide_work
from rabbet_kernels.cpu.library import C_FLOATS, Library
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import HALVES, ITEMSIZE
from rabbet_kernels.ir.plan import Call, Step
from rabbet_kernels.ir.window import Span, in_three_dimensions, tap_count


class PoolArgs(Struct):
    rows: int  # Of the output.
    rows_per_task: int
    channels: int
    depth: Span
    height: Span
    width: Span
    tiles_input: int  # Whether each cell of the input lies in exactly one window.


# Each kernel has the name of its primitive.
LIBRARY = Library(
    ("pooling.c",),
    dict.fromkeys(("average_pool", "average_pool_grad", "max_pool", "max_pool_grad"), PoolArgs),
    dtypes=(*C_FLOATS, *HALVES),
)


def _tiles(span: Span) -> bool:
    return span.stride == span.size and span.position(span.output, 0) >= span.input


def _suits_halves(target: Target, call: Call) -> bool:
    """A pixel must be whole vectors. A gradient that adds to a cell would round it twice."""
    overlaps = any(span.stride < span.size for span in call.params["window"])
    pixel_bytes = call.writes[0].shape[-1] * ITEMSIZE["float32"]
    return not (pixel_bytes % target.vector_bytes or (overlaps and call.op.endswith("_grad")))


def pool(target: Target, call: Call) -> list[Step]:
    if call.writes[0].dtype in HALVES and not _suits_halves(target, call):
        return widened(call, "float32")
    steps: list[Step] = []
    reads, (out,) = contiguous(call.reads, steps), call.writes
    spans = in_three_dimensions(call.params["window"])
    depth, height, width = spans
    batch, channels = reads[0].shape[0], out.shape[-1]
    image_rows, row_length = depth.output * height.output, width.output * channels
    row_work = row_length * tap_count(spans)

    # The windows of neighbouring rows overlap, so only one task may add into an image.
    is_gradient = call.op.endswith("_grad")
    unit = image_rows if is_gradient else 1
    units = batch * image_rows // unit
    chunk, tasks = divide_work(units, unit * row_work)
    args = PoolArgs(
        rows=batch * image_rows,
        rows_per_task=chunk * unit,
        channels=channels,
        depth=depth,
        height=height,
        width=width,
        tiles_input=all(map(_tiles, spans)),
    )
    columns = 0 if is_gradient else channels
    launch = LIBRARY.launch(
        target, call.op, out.dtype, reads, (out,), args, tasks, result_columns=columns
    )
    return [*steps, launch]
