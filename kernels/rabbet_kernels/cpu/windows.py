"""Launches of windows.c: pooling and depthwise convolution."""

import math

from rabbet_kernels.cpu.launch import Launch, divide_work, library_kernel
from rabbet_kernels.expansion import combine_partials, contiguous
from rabbet_kernels.memory import View
from rabbet_kernels.plan import Call, Step
from rabbet_kernels.window import in_three_dimensions

DTYPES = ("float32", "float64")
POOLS = ("average_pool", "average_pool_grad", "max_pool", "max_pool_grad")

_WRITES_INPUT_SHAPE = ("average_pool_grad", "max_pool_grad", "conv_input_grad")
_MAX_PARTIAL_SUMS = 32


def expand_window(call: Call) -> list[Step]:
    steps: list[Step] = []
    reads, (out,) = contiguous(call.reads, steps), call.writes
    spans = in_three_dimensions(call.params["window"])
    depth, height, width = spans
    batch, channels = reads[0].shape[0], out.shape[-1]
    image_rows, row_length = depth.output * height.output, width.output * channels
    row_work = row_length * math.prod(span.size for span in spans)

    # The windows of neighbouring rows overlap, so only one task may add into an image.
    unit = image_rows if call.op in _WRITES_INPUT_SHAPE else 1
    units = batch * image_rows // unit
    chunk, tasks = divide_work(units, unit * row_work)
    writes, after = [out], list[Step]()
    if call.op == "conv_kernel_grad":
        chunk = max(chunk, math.ceil(units / _MAX_PARTIAL_SUMS))
        tasks = math.ceil(units / chunk)
        writes = [View.fresh((tasks, *out.shape), out.dtype)]
        after.append(combine_partials(writes[0], out))
    elif call.op.endswith("pool_grad"):
        writes.append(View.fresh((tasks, row_length), out.dtype))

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
    name = call.op if call.op in POOLS else f"depthwise_{call.op}"
    kernel = library_kernel("windows.c", name, out.dtype)
    return [*steps, Launch(reads, tuple(writes), kernel, args, tasks), *after]
