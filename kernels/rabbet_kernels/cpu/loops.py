"""Lays a fused loop out for the CPU: the order of its axes, and its division into tasks.

The division follows from the shape alone, so sums do not depend on the number of threads.
"""

import itertools
import math
import operator

from rabbet_kernels.common.expansion import ceil_div, combine_partials, without_broadcast
from rabbet_kernels.cpu.bytecode import translate
from rabbet_kernels.cpu.launch import TASK_ELEMENTS, Launch, Partition, Tasks, divide_work
from rabbet_kernels.cpu.loop_source import Access, LoopArgs, Pointer, loop_kernel
from rabbet_kernels.cpu.target import LINE_FLOATS, Target
from rabbet_kernels.ir.dtypes import ITEMSIZE, Shape, reduction_identity
from rabbet_kernels.ir.memory import View, merge_axes, row_major_strides
from rabbet_kernels.ir.plan import Loop, Result, Step

_SLOW_OPS = frozenset(
    {"exp", "expm1", "log", "log1p", "erf", "normal_cdf", "sigmoid", "tanh", "power", "sin", "cos"}
)
_SHORT_ROW, _AMPLE_ROW, _LONG_ROW = 4, 128, 512
_SMALL_SHARE = 16
_ENOUGH_TASKS = 8
_ROW_GRANULE = 64  # Tasks that share a row meet on a vector and cache-line boundary.
_MIN_PARTIAL_ITEMS, _AMPLE_PARTIAL_ITEMS = 20, 128  # That a task adds into each of its totals.
_LONG_SUM = 1 << 14  # Longer sums are split, or their rounding errors would pile up.


def _ordered_axes(loop: Loop) -> list[Shape]:
    """At least two axes, each as its size and every operand's stride. The last is vectorized."""
    views = (*loop.reads, *loop.writes)
    axes = merge_axes(zip(loop.shape, *(view.strides for view in views)))
    if not axes:
        axes = [(1, *[0] * len(loop.reads), *[1] * len(loop.writes))]
    size, *strides = axes[-1]
    # A row that is gathered or summed needs more elements to repay its fixed cost.
    is_plain = {*strides[: len(loop.reads)]} <= {0, 1} and {*strides[len(loop.reads) :]} == {1}
    long = [i for i, axis in enumerate(axes) if axis[0] >= _SHORT_ROW**2]
    if long and size < (_SHORT_ROW if is_plain else 2 * _SHORT_ROW):
        axes.append(axes.pop(long[-1]))  # Its elements lie the closest.
    return axes if len(axes) > 1 else [(1, *[0] * len(views)), *axes]


def _cost(loop: Loop) -> int:
    """The work of an element, in units of a plain pass over memory."""
    streams = sum(not view.is_broadcast for view in (*loop.reads, *loop.writes))
    slow = sum(instruction.op in _SLOW_OPS for instruction in loop.body)
    return max((streams + len(loop.body) // 4) // 3, 1) + 2 * slow


def _split(sizes: list[int], reduced: list[int], cost: int) -> tuple[int, int]:
    """The axis that tasks divide, and the positions that each takes."""
    total, items = math.prod(sizes), math.prod(sizes[axis] for axis in reduced)
    if total * cost <= TASK_ELEMENTS:
        return 0, sizes[0]
    outermost = next((axis for axis, size in enumerate(sizes) if size > 1), 0)
    kept = [axis for axis in range(len(sizes)) if axis not in reduced]
    is_tall = outermost in reduced and items >= 2 * _MIN_PARTIAL_ITEMS
    in_parts = is_tall or items > _LONG_SUM or not kept
    # Tasks that each take a thin strip of every row all pass through the same pages.
    pieces = sizes if in_parts else [*sizes[:-1], ceil_div(sizes[-1], _LONG_ROW)]
    candidates = reduced if in_parts else kept
    axis = max(candidates, key=lambda a: (min(pieces[a], _ENOUGH_TASKS), sizes[a] > 1, -a))
    if in_parts and items // sizes[axis] > _LONG_SUM:
        axis = max(reduced, key=sizes.__getitem__)
    if in_parts:
        per_task = ceil_div(TASK_ELEMENTS * sizes[axis], total)
        fewest = min(max(items // _ENOUGH_TASKS, _MIN_PARTIAL_ITEMS), _AMPLE_PARTIAL_ITEMS)
        chunk = max(per_task, ceil_div(fewest * sizes[axis], items))
    else:
        chunk, _ = divide_work(sizes[axis], cost * total // sizes[axis])
    if 2 < (tasks := ceil_div(sizes[axis], chunk)) < 2 * _ENOUGH_TASKS:
        chunk = ceil_div(sizes[axis], tasks - tasks % 2)  # An odd one out would leave cores idle.
    if axis == len(sizes) - 1:
        chunk = ceil_div(chunk, _ROW_GRANULE) * _ROW_GRANULE
    return axis, chunk


def _access(row_stride: int, column_stride: int) -> Access:
    if column_stride:
        return Access.CONTIGUOUS if column_stride == 1 else Access.STRIDED
    return Access.PER_ROW if row_stride else Access.FIXED


def _rows_to_join(rows: int, columns: int, reduces: bool, most: int) -> int:
    """Short rows waste lanes, or make each step of a sum wait for the one before."""
    waits = reduces and columns <= 2 * LINE_FLOATS
    if columns > _AMPLE_ROW or not (columns % LINE_FLOATS or waits):
        return 1
    counts = range(1, max(min(_LONG_ROW // columns + 1, most), 1) + 1)
    lengths = [n * columns for n in counts if rows % n == 0]
    whole = (n for n in lengths if n >= _AMPLE_ROW and n % LINE_FLOATS == 0)
    return next(whole, lengths[-1]) // columns


def _with_longer_rows(target: Target, loop: Loop) -> list[Step]:
    """Several short rows as one. Empty where that does not apply.

    An operand that does not run on from row to row must be small, as a bias or a group's mean is.
    It is spread over a long row first or, if it is a total, folded from one afterwards.
    """
    views, size = (*loop.reads, *loop.writes), math.prod(loop.shape)
    if size < TASK_ELEMENTS // 4:
        return []
    axes = merge_axes(zip(loop.shape, *(view.strides for view in views)))
    if len(axes) < 2:
        return []
    (*outer, rows, columns), *strides = zip(*axes)
    repeated = (far for *far, down, across in strides if across and not down)
    copies = max((math.prod(itertools.compress(outer, far)) for far in repeated), default=1)
    most = size // (_SMALL_SHARE * copies * columns)
    times = _rows_to_join(rows, columns, any(result.reducer for result in loop.results), most)
    if times == 1:
        return []

    shape, longer = (*outer, rows // times, times * columns), []
    before, after = list[Step](), list[Step]()
    for i, (view, (*far, down, across)) in enumerate(zip(views, strides)):
        if down == across * columns:
            longer.append(view.restride(shape, (*far, down * times, across)))
            continue
        kept = [n if stride else 1 for n, stride in zip(shape, (*far, down))]
        view = view.restride((*kept, times, columns), (*far, down * times, down, across))
        if view.size * _SMALL_SHARE > size:
            return []
        spread = View.fresh(view.shape, view.dtype)
        if i < len(loop.reads):
            before.append(Loop.copy(view, spread))
        else:
            after.append(
                combine_partials(spread, view, loop.results[i - len(loop.reads)].reducer or "add")
            )
        row_by_row = (*kept, times * columns)
        longer.append(
            spread.restride(row_by_row, row_major_strides(row_by_row)).broadcast_to(shape)
        )
    reads, writes = tuple(longer[: len(loop.reads)]), tuple(longer[len(loop.reads) :])
    return [
        *before,
        *expand_loop(target, Loop(reads, writes, shape, loop.body, loop.results)),
        *after,
    ]


def expand_loop(target: Target, loop: Loop) -> list[Step]:
    return _with_longer_rows(target, loop) or _launched(target, loop)


def _launched(target: Target, loop: Loop) -> list[Step]:
    """The launch of `loop`, and the loops that combine its tasks' totals."""
    views = [*loop.reads, *loop.writes]
    reducers = {len(loop.reads) + i: r.reducer for i, r in enumerate(loop.results) if r.reducer}
    if 0 in loop.shape:
        # Nothing to store, but a reduction over an empty axis still has its identity.
        empty = [(without_broadcast(views[i]), reducer) for i, reducer in reducers.items()]
        return [Loop.fill(v, reduction_identity(r, v.dtype)) for v, r in empty if v.size]

    axes = _ordered_axes(loop)
    sizes, strides = [axis[0] for axis in axes], [axis[1:] for axis in axes]
    reduced = [
        axis
        for axis, size in enumerate(sizes)
        if size > 1 and any(strides[axis][i] == 0 for i in reducers)
    ]
    split_axis, chunk = _split(sizes, reduced, _cost(loop))
    tasks = ceil_div(sizes[split_axis], chunk)
    task_strides = [chunk * stride for stride in strides[split_axis]]

    after: list[Step] = []
    for i, reducer in reducers.items() if split_axis in reduced and tasks > 1 else ():
        totals = without_broadcast(views[i])
        shape, steps = (tasks, *loop.shape), (totals.size, *views[i].strides)
        views[i] = View.fresh((tasks, totals.size), totals.dtype).restride(shape, steps)
        after.append(combine_partials(without_broadcast(views[i]), totals, reducer))
        task_strides[i] = totals.size

    itemsizes = [ITEMSIZE[view.dtype] for view in views]

    args = LoopArgs(
        sizes=sizes,
        total_sizes=[1 if axis in reduced else size for axis, size in enumerate(sizes)],
        split_axis=split_axis,
        chunk=chunk,
        task_strides=[*map(operator.mul, task_strides, itemsizes)],
        outer_strides=[n for outer in strides[:-2] for n in map(operator.mul, outer, itemsizes)],
        row_strides=strides[-2],
        column_strides=strides[-1],
    )
    operands = tuple(
        Pointer(i, view.dtype, _access(strides[-2][i], strides[-1][i]))
        for i, view in enumerate(views)
    )
    # A total of one item is a plain store, which may lie on an operand.
    results = loop.results if reduced else tuple(Result(r.register) for r in loop.results)
    kernel = loop_kernel(target.vector_bytes, operands, loop.body, results)
    per_column = frozenset(i for i, down in enumerate(strides[-2]) if sizes[-2] > 1 and not down)
    kernel = kernel._replace(bytecode=translate(operands, per_column, loop.body, results))
    writes = tuple(views[len(loop.reads) :])
    launch = Launch(loop.reads, writes, kernel, args.words(), tasks, pointwise=True)

    def by_rows(blocks: Partition) -> Tasks | None:
        for axis, size in enumerate(sizes):
            times, rest = divmod(size, loop.shape[0])  # The first axis may have taken in others.
            steps = [times * stride for stride in strides[axis]]
            if not rest and steps == [view.strides[0] for view in views]:
                distances = [blocks.size * step * n for step, n in zip(steps, itemsizes)]
                changed = {"chunk": blocks.size * times, "task_strides": distances}
                return Tasks(args.words_with(split_axis=axis, **changed), blocks.pieces)
        return None

    launch.by_rows = None if after else by_rows
    return [launch, *after]
