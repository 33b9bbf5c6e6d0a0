"""Keeps element-wise work on a transposed array in that array's own order.

Channels-first images, for one, stay channels-last in memory from one convolution to the next.
"""

import collections
from collections.abc import Iterable

from rabbet_kernels.ir.dtypes import Shape
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Loop

ROW_MAJOR: Shape = ()


def order_of(view: View) -> Shape | None:
    """The axes from outermost to innermost in memory. A broadcast view has no say."""
    if view.is_broadcast:
        return None
    spread = [axis for axis, size in enumerate(view.shape) if size > 1]
    if not spread or view.strides[spread[-1]] == 1:
        return ROW_MAJOR
    order = sorted(spread, key=lambda axis: -abs(view.strides[axis]))
    units = [axis for axis, size in enumerate(view.shape) if size <= 1]
    return ROW_MAJOR if order[-1] == spread[-1] else (*units, *order)


def prevailing(orders: Iterable[Shape | None]) -> Shape | None:
    """The order that most have. A tie goes to row-major."""
    votes = collections.Counter(order for order in orders if order is not None)
    return max(votes, key=lambda order: (votes[order], order == ROW_MAJOR), default=None)


def fresh_in(order: Shape | None, shape: Shape, dtype: str) -> View:
    if not order:
        return View.fresh(shape, dtype)
    stored = View.fresh(tuple(shape[axis] for axis in order), dtype)
    return stored.transpose(tuple(map(order.index, range(len(order)))))


def in_memory_order(loop: Loop) -> Loop:
    order = prevailing(map(order_of, (*loop.reads, *loop.writes)))
    if not order:
        return loop
    reads, writes = (tuple(v.transpose(order) for v in part) for part in (loop.reads, loop.writes))
    return Loop(reads, writes, writes[0].shape, loop.body, loop.results)
