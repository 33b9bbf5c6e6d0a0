"""The gradient of a `while_loop`, whose number of iterations is known only once it has run.

A compiled step's memory is fixed, so not all iterations fit. A stack holds the carries of
some, and the others are recomputed from the nearest. This is binomial checkpointing: `s` free
slots reverse `comb(s + r, r)` iterations, and recompute none of them more than `r` times. With 64
slots, `r` is 2 for two thousand iterations and 5 for ten million.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rabbet.core.dtypes import INEXACT
from rabbet.core.graph import Graph
from rabbet.core.primitive import Gradients
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import tensor, zeros_like
from rabbet.ops.elementwise import where
from rabbet.ops.indexing import gather, scatter
from rabbet.ops.shapes import broadcast_to
from rabbet.transforms.autodiff import pull_back_through, spread
from rabbet.transforms.control.parts import take_apart
from rabbet.transforms.control.staging import Tensors
from rabbet_kernels.ir.dtypes import ITEMSIZE

_MAX_TURNS = 2**31 - 1
_FEWEST_SLOTS, _MOST_SLOTS, _STACK_BYTES = 8, 64, 16 << 20


def _count_slots(carry: Tensors) -> int:
    nbytes = sum(x.size * ITEMSIZE[x.dtype] for x in carry)
    return min(max(_STACK_BYTES // nbytes, _FEWEST_SLOTS), _MOST_SLOTS)


@functools.cache
def _reaches(slots: int) -> list[list[int]]:
    """For each stack height, how many iterations it can reverse with 0, 1, 2... runs of each."""
    runs = next(r for r in itertools.count() if math.comb(slots - 1 + r, r) >= _MAX_TURNS)
    return [
        [min(math.comb(free + r, r), _MAX_TURNS) for r in range(runs)]
        for free in reversed(range(slots))
    ]


def _slot(stack: Tensors, top: Tensor) -> list[Tensor]:
    return [gather(x, top, axis=0) for x in stack]


class _Reversal(NamedTuple):
    """`left` iterations are still to be reversed. `stack` has the carry before some of them,
    up to slot `top`. `flowing` is the gradient of the carry's floats after the last."""

    left: Tensor
    top: Tensor
    stack: Tensors
    flowing: Tensors
    totals: Tensors


def pull_back_from_checkpoints(
    graph: Graph,
    wanted: Sequence[bool],
    grads: Tensors,
    outputs: Tensors,
    inputs: Tensors,
    while_loop: Callable[..., Any],
) -> Gradients:
    """The carry is the loop's flag, its count of iterations from 0, and then the user's."""
    carried = len(outputs)
    start, fixed = inputs[:carried], inputs[carried:]
    is_float = [x.dtype in INEXACT for x in start]
    slots = _count_slots(start)

    def push(state: tuple[Tensor, Tensors], left: Tensor) -> tuple[Tensor, Tensors]:
        """Run on from the top checkpoint, and leave another."""
        top, stack = state
        saved = _slot(stack, top)
        reaches = gather(tensor(_reaches(slots)), top, axis=0)
        stop = saved[1] + where(reaches < left - saved[1], reaches, 0).max()
        carry = while_loop(lambda c: c[1] < stop, lambda c: graph.replay([*c, *fixed]), saved)
        top = top + 1
        return top, [scatter(x, top, new, axis=0, add=False) for x, new in zip(stack, carry)]

    def floats_after_turn(given: Tensors) -> Tensors:
        return list(itertools.compress(graph.replay(given), is_float))

    def reverse_last_turn(state: _Reversal) -> _Reversal:
        left, top, stack, flowing, totals = state
        top, stack = while_loop(
            lambda state: gather(state[1][1], state[0], axis=0) < left - 1,
            lambda state: push(state, left),
            (top, stack),
        )
        sources, given = [*is_float, *wanted[carried:]], [*_slot(stack, top), *fixed]
        found = pull_back_through(floats_after_turn, sources, flowing, given)
        terms = take_apart(found[len(flowing) :])
        totals = [parts.added_to(total) for parts, total in zip(terms, totals)]
        return _Reversal(left - 1, top - 1, stack, found[: len(flowing)], totals)

    first = _Reversal(
        left=outputs[1],
        top=tensor(0, "int64"),
        stack=[broadcast_to(x, (slots, *x.shape)) for x in start],
        flowing=list(itertools.compress(grads, is_float)),
        totals=[zeros_like(x) for x in itertools.compress(fixed, wanted[carried:])],
    )
    last = while_loop(lambda state: state.left > 0, reverse_last_turn, first)
    return [*spread(is_float, last.flowing), *spread(wanted[carried:], last.totals)]
