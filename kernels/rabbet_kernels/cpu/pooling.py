"""Launches of pooling.c: pooling and its gradients."""

from rabbet_kernels.common.expansion import contiguous
from rabbet_kernels.cpu.launch import Launch, divide_work, library_kernel
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Step
from rabbet_kernels.ir.window import in_three_dimensions, tap_count

POOLS = ("average_pool", "average_pool_grad", "max_pool", "max_pool_grad")


def pool(call: Call) -> list[Step]:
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
    writes = (out, View.fresh((tasks, row_length), out.dtype)) if is_gradient else (out,)

    args = [
        batch * image_rows,
        chunk * unit,
        channels,
        *depth.numbers,
        *height.numbers,
        *width.numbers,
    ]
    for tap in range(width.size):
        outputs = width.outputs_reached(tap)
        args += [outputs.start, len(outputs)]
    kernel = library_kernel("pooling.c", call.op, out.dtype)
    return [*steps, Launch(reads, writes, kernel, args, tasks)]
