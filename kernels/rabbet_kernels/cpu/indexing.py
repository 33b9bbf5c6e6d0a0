"""Launches of indexing.c, long_sums.c and random.c."""

from rabbet_kernels.common.expansion import around, ceil_div, contiguous
from rabbet_kernels.cpu.launch import (
    TASK_ELEMENTS,
    Kernel,
    Launch,
    divide_work,
    library_kernel,
)
from rabbet_kernels.ir.dtypes import ITEMSIZE, sum_dtype
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Step

_BUSY = 256  # The updates after which a row of a long scatter gets wide totals.


def _long_sum(name: str) -> Kernel:
    return library_kernel("long_sums.c", name, "float32", BUSY=_BUSY)


def check_index(call: Call) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous(call.reads, steps)
    kernel = library_kernel("indexing.c", "check_index", x.dtype)
    args = [x.size, call.params["size"], call.params["lowest"]]
    checks = Call((x,), call.writes, call.op, call.params)
    return [*steps, Launch((x,), call.writes, kernel, args, checks=checks)]


def gather(call: Call) -> list[Step]:
    steps: list[Step] = []
    table, positions = contiguous(call.reads, steps)
    outer, size, inner = around(table, call.params["axis"])
    chunk, tasks = divide_work(outer * positions.size, inner)
    # Only bits move, so any type of the same size will do, and float32's is compiled anyway.
    moved = {1: "uint8", 2: "uint16", 4: "float32", 8: "int64"}[ITEMSIZE[table.dtype]]
    kernel = library_kernel("indexing.c", "gather", moved)
    args = [outer, size, inner, positions.size, chunk]
    return [*steps, Launch((table, positions), call.writes, kernel, args, tasks)]


def scatter(call: Call) -> list[Step]:
    (out,) = call.writes
    steps: list[Step] = [Loop.copy(call.reads[0], out)]
    positions, updates = contiguous(call.reads[1:], steps)
    outer, size, inner = around(out, call.params["axis"])
    chunk, tasks = divide_work(outer, positions.size * inner)
    name = "scatter_add" if call.params["add"] else "scatter_set"
    kernel = library_kernel("indexing.c", name, out.dtype)
    args, writes = [outer, size, inner, positions.size, chunk], call.writes
    if call.params["add"] and sum_dtype(out.dtype, positions.size) != out.dtype:
        kernel = _long_sum("long_scatter_add")
        writes = out, View.fresh((tasks, positions.size // _BUSY, inner), "float64")
    return [*steps, Launch((positions, updates), writes, kernel, args, tasks)]


def cumsum(call: Call) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous(call.reads, steps)
    outer, size, inner = around(x, call.params["axis"])
    chunk, tasks = divide_work(outer, size * inner)
    kernel = library_kernel("indexing.c", "cumsum", x.dtype)
    if sum_dtype(x.dtype, size) != x.dtype:
        kernel = _long_sum("long_cumsum")
    return [*steps, Launch((x,), call.writes, kernel, [outer, size, inner, 0, chunk], tasks)]


def argsort(call: Call) -> list[Step]:
    steps: list[Step] = []
    (x,) = contiguous(call.reads, steps)
    outer, size, _ = around(x, len(x.shape) - 1)
    chunk, tasks = divide_work(outer, size * size.bit_length())
    writes = (*call.writes, View.fresh((tasks, size), "int32"))
    kernel = library_kernel("indexing.c", "argsort", x.dtype)
    return [*steps, Launch((x,), writes, kernel, [outer, size, 1, 0, chunk], tasks)]


def random_bits(call: Call) -> list[Step]:
    steps: list[Step] = []
    reads, count = contiguous(call.reads, steps), call.params["count"]
    kernel = library_kernel("random.c", "random_bits", "uint32")
    tasks = ceil_div(count, TASK_ELEMENTS)
    return [*steps, Launch(reads, call.writes, kernel, [count, TASK_ELEMENTS], tasks)]
