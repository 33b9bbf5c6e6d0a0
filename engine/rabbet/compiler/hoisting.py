"""Finds the steps of a loop's body that give the same result on every turn, by their dataflow."""

from collections.abc import Collection, Sequence

from rabbet_kernels.ir.memory import Buffer
from rabbet_kernels.ir.plan import Call, Step


def _varying_buffers(body: Sequence[Step], moving: Collection[Buffer]) -> set[Buffer]:
    """`moving`, which are a loop's carry and cursors, and all that has to be written in the loop.

    Several steps may build one buffer, as in a fill and a sum. They stay or leave together.
    """
    placed = (view.buffer for step in body for view in step.writes if view.buffer.home)
    varying, known = {*moving, *placed}, -1
    while known < len(varying):
        known = len(varying)
        for step in body:
            if _must_stay(step, varying):
                varying.update(view.buffer for view in step.writes)
    return varying


def _must_stay(step: Step, varying: Collection[Buffer]) -> bool:
    return step.may_fail or any(view.buffer in varying for view in (*step.reads, *step.writes))


def mark_invariant_reads(body: Sequence[Step], moving: Collection[Buffer]) -> None:
    """Tell each call which operands a device may prepare at leisure, since that will be hoisted."""
    varying = _varying_buffers(body, moving)
    for step in body:
        if isinstance(step, Call):
            step.invariant = [i for i, view in enumerate(step.reads) if view.buffer not in varying]


def hoist(body: Sequence[Step], moving: Collection[Buffer]) -> tuple[list[Step], list[Step]]:
    """The steps that can run once before the loop, and those that remain in it."""
    varying = _varying_buffers(body, moving)
    before, inside = list[Step](), list[Step]()
    for step in body:
        (inside if _must_stay(step, varying) else before).append(step)
    return before, inside
