"""Gives each thread its own rows for all iterations of a loop, as an RNN's batch allows.

The threads then meet at no barrier until the loop ends, and share no cache line that they write.
Whether that is safe follows from the addresses that each would touch.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rabbet_kernels.cpu.launch import Launch, Partition, Tasks, divide_evenly
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.plan import Repeat

_MIN_ROWS, _MAX_ROWS = 4, 128  # For a thread. With more, the barriers hardly count.
_MIN_FLOPS = 1 << 20  # Of the whole loop.
_MAX_STEPS = 32


class Fork(NamedTuple):
    """Each launch's tasks are that many runs of equal length, one for each block of rows."""

    blocks: int
    launches: dict[Launch, Tasks]


def fork_by_rows(target: Target, repeat: Repeat) -> Fork | None:
    body = [step for step in repeat.body if isinstance(step, Launch)]
    if (
        not isinstance(repeat.iterations, int)
        or not 0 < len(body) == len(repeat.body) <= _MAX_STEPS
    ):
        return None
    flops = repeat.iterations * sum(step.work.flops for step in body if step.work)
    # Each thread reads all of these, where it would otherwise take some of their columns.
    shared = {view.buffer for step in body for view in step.read_by_all_rows}
    if flops < _MIN_FLOPS or sum(buffer.nbytes for buffer in shared) > target.l2_bytes * 3 // 4:
        return None

    rows = (*body[0].writes[0].shape, 1)[0]
    blocks = divide_evenly(rows, max(min(target.threads, rows // _MIN_ROWS), 1))
    if blocks.pieces == 1 or blocks.size > _MAX_ROWS or not _are_apart(body, rows, blocks):
        return None
    divided = {step: tasks for step in body if step.by_rows and (tasks := step.by_rows(blocks))}
    return Fork(blocks.pieces, divided) if len(divided) == len(body) else None


class _Span(NamedTuple):
    block: int
    start: int
    end: int

    def meets(self, other: "_Span") -> bool:
        return self.block != other.block and self.start < other.end and other.start < self.end


def _are_apart(body: Sequence[Launch], rows: int, blocks: Partition) -> bool:
    """Whether no block of rows writes a byte that another reads or writes."""
    written = collections.defaultdict[Buffer, set[_Span]](set)
    touched = collections.defaultdict[Buffer, set[_Span]](set)
    for step in body:
        for i, view in enumerate((*step.reads, *step.writes)):
            is_shared = view in step.read_by_all_rows
            if not is_shared and view.shape[:1] != (rows,):
                return False
            root, _ = view.locate()
            for block, first in enumerate(range(0, rows, blocks.size)):
                part = view if is_shared else view.narrow(0, first, min(blocks.size, rows - first))
                touched[root].add(span := _span_of(block, part))
                if i >= len(step.reads):
                    written[root].add(span)
    pairs = (itertools.product(spans, touched[root]) for root, spans in written.items())
    return not any(a.meets(b) for a, b in itertools.chain.from_iterable(pairs))


def _span_of(block: int, view: View) -> _Span:
    before, nbytes = view.reach
    start = view.locate()[1] - before
    return _Span(block, start, start + nbytes)
