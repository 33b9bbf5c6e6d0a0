"""Moves a step out of a loop if its dataflow shows that every iteration gives the same result."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.plan import Branch, KernelStep, Plan, Repeat, Step

SMALL_BYTES = 1 << 16  # A larger result of weights alone may be a dequantized copy of one.
StepTest = Callable[[Step], bool]


def changed_by_loop(step: Step) -> set[Buffer] | None:
    """The carry and the cursors, if `step` is a loop that is sure to run its body again."""
    if not (isinstance(step, Repeat) and isinstance(step.iterations, int) and step.iterations > 1):
        return None
    return {*(view.buffer for view in step.writes), *step.cursors}


def _may_fail(step: Step) -> bool:
    return step.may_fail


def varying_buffers(
    steps: Sequence[Step], changing: Collection[Buffer], is_pinned: StepTest = _may_fail
) -> set[Buffer]:
    """`changing`, and all that has to be written again when they change.

    Several steps may build one buffer, as in a fill and a sum. They stay or leave together.
    """
    varying, known = set(changing), -1
    while known < len(varying):
        known = len(varying)
        for step in steps:
            if _must_stay(step, varying, is_pinned):
                varying.update([view.buffer for view in step.writes])
    return varying


def _must_stay(step: Step, varying: Collection[Buffer], is_pinned: StepTest) -> bool:
    for view in (*step.reads, *step.writes):
        if view.buffer in varying:
            return True
    return is_pinned(step)


def split_invariant(
    steps: Sequence[Step], changing: Collection[Buffer], is_pinned: StepTest = _may_fail
) -> tuple[list[Step], list[Step]]:
    """The steps that can run once, ahead of all runs of the others, and those others."""
    varying = varying_buffers(steps, changing, is_pinned)
    once, always = list[Step](), list[Step]()
    for step in steps:
        (always if _must_stay(step, varying, is_pinned) else once).append(step)
    return once, always


def hoist(plan: Plan) -> Plan:
    return plan.with_steps(_hoist(plan.steps))


def _hoist(steps: Sequence[Step]) -> list[Step]:
    """Inner loops come first, so that a step can leave several."""
    hoisted: list[Step] = []
    for step in steps:
        if step.blocks:
            step = step.with_blocks(list(map(_hoist, step.blocks)))
        if (changing := changed_by_loop(step)) is not None:
            hoisted += _with_invariants_first(step, changing, _may_fail)
        elif isinstance(step, Repeat) and isinstance(step.iterations, View):
            hoisted += _hoisted_from_open_loop(step, step.iterations)
        else:
            hoisted.append(step)
    return hoisted


def _with_invariants_first(
    loop: Step, changing: Collection[Buffer], is_pinned: StepTest
) -> list[Step]:
    once, body = split_invariant(loop.blocks[0], changing, is_pinned)
    # What the loop reads stays alive until its last iteration.
    needed = {view.buffer for inner in body for view in inner.reads}
    prepared = (view for inner in once for view in inner.writes if view.buffer in needed)
    return [*once, dataclasses.replace(loop.with_blocks([body]), reads=(*loop.reads, *prepared))]


def _hoisted_from_open_loop(loop: Repeat, condition: View) -> list[Step]:
    """Generation needs its memory, so only small results leave. Checks of indices do too, such as
    those of int4's groups, but they must not fail unless the loop starts."""

    def is_pinned(step: Step) -> bool:
        is_large = any(view.buffer.nbytes > SMALL_BYTES for view in step.writes)
        return is_large or (step.may_fail and not isinstance(step, KernelStep))

    steps = _with_invariants_first(loop, {x.buffer for x in loop.writes}, is_pinned)
    if any(step.may_fail for step in steps[:-1]):
        return [Branch((condition, *loop.reads), loop.writes, cases=([], steps))]
    return steps
