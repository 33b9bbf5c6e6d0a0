"""Writes loops that follow one another as one: plain, with a tail, or over rows.

The largest of them set its shape. Any other must have one element for each total.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence

from rabbet.compiler.terms import Store, Term, Terms, assemble, reshaped
from rabbet_kernels.ir.dtypes import FLOATS, Shape
from rabbet_kernels.ir.memory import Buffer, View, merge_axes
from rabbet_kernels.ir.plan import Loop
from rabbet_kernels.ir.rows import Rows


def ways_to_join(loops: Sequence[Loop], needed: Collection[Buffer]) -> Iterator[Loop]:
    """The plainer way first. Each buffer that the loops write must have no other writer."""
    size = max(map(_size, loops))
    full = [loop for loop in loops if _size(loop) == size]
    if (shape := _common_shape(full)) is None:
        return
    totals = (
        to for loop in full for to, result in zip(loop.writes, loop.results) if result.reducer
    )
    reductions = set(map(_reduced_axes, reshaped(totals, shape) or ()))
    along_rows, down_columns = (len(shape) - 1,), tuple(range(len(shape) - 1))
    if len(reductions) < 2:
        yield from _joined(Loop, loops, shape, min(reductions, default=()), needed)
    if down_columns and along_rows in reductions <= {along_rows, down_columns}:
        yield from _joined(Rows, loops, shape, along_rows, needed)
    if shape == (size,) and reductions == {along_rows} and any(map(_reduces_one_row, full)):
        yield from _joined(Rows, loops, (1, size), (0, 1), needed)


def _reduces_one_row(loop: Loop) -> bool:
    """As for a decoder's token. Norms of weights and checks of gradients are better bundled."""
    totals = (to for to, result in zip(loop.writes, loop.results) if result.reducer)
    is_row = len(loop.shape) > 1 and _size(loop) == loop.shape[-1]
    return is_row and any(total.dtype in FLOATS for total in totals)


def _size(loop: Loop) -> int:
    return math.prod(loop.shape)


def _reduced_axes(target: View) -> Shape:
    return tuple(axis for axis, stride in enumerate(target.strides) if not stride)


def _common_shape(loops: Sequence[Loop]) -> Shape | None:
    """The fewest axes along which all their views have strides."""
    cuts = {1}  # The number of elements behind each boundary between axes.
    for loop in loops:
        axes = merge_axes(zip(loop.shape, *(v.strides for v in (*loop.reads, *loop.writes))))
        cuts.update(itertools.accumulate((size for size, *_ in reversed(axes)), operator.mul))
    pairs = list(itertools.pairwise(sorted(cuts, reverse=True)))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(outer // inner for outer, inner in pairs)


def _follows_totals(kind: type[Loop], loop: Loop, per_total: Shape) -> bool:
    """The loop after a plain loop's single total is left to be bundled with its like."""
    is_pointwise = not any(result.reducer for result in loop.results)
    may_follow = kind is Rows or _size(loop) > 1
    return is_pointwise and may_follow and _size(loop) == math.prod(per_total)


def _joined(
    kind: type[Loop], loops: Sequence[Loop], shape: Shape, axes: Shape, needed: Collection[Buffer]
) -> Iterator[Loop]:
    """One of `kind` that can use its totals along `axes`, if there is one."""
    per_total = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    terms, stores, values = Terms(), list[Store](), dict[View, Term]()
    written: dict[Buffer, bool] = {}  # Whether it is known as soon as its own element is read.
    for loop in loops:
        is_full = _size(loop) == math.prod(shape)
        if not (is_full or _follows_totals(kind, loop, per_total)):
            return
        if not (views := reshaped((*loop.reads, *loop.writes), shape if is_full else per_total)):
            return
        views = tuple(view.broadcast_to(shape) for view in views)
        reads, writes = views[: len(loop.reads)], views[len(loop.reads) :]
        for view in (view for view in reads if view.buffer in written):
            if view not in values or (kind is Loop and is_full and not written[view.buffer]):
                return
        spread = dataclasses.replace(loop, writes=writes)
        for store in terms.stores(spread, (values.get(view, view) for view in reads)):
            value, target, reducer = store
            written[target.buffer] = is_full and not reducer
            if not reducer:
                values[target] = value
            elif _reduced_axes(target) == axes:
                values[target] = terms.apply(f"total_{reducer}", target.dtype, [value])
                store = Store(values[target], target) if kind is Rows else store
            if store.reducer or target.buffer in needed:
                stores.append(store)
    if stores:
        yield assemble(stores, kind)
