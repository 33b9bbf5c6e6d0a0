"""Has the device turn each loop and call into launches of its kernels."""

import dataclasses
from collections.abc import Collection, Sequence

from rabbet.compiler.hoisting import changed_by_loop, varying_buffers
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.memory import Buffer
from rabbet_kernels.ir.plan import Call, Loop, Plan, Step


def select_kernels(plan: Plan, device: Device) -> Plan:
    return dataclasses.replace(plan, steps=_select(plan.steps, None, device))


def _select(
    steps: Sequence[Step], changing: Collection[Buffer] | None, device: Device
) -> list[Step]:
    """`changing` is what differs between runs of `steps`, or None if nothing will be hoisted."""
    # Nested blocks come first, since their kernels decide whether they can fail.
    steps = [_with_inner_kernels(step, device) if step.blocks else step for step in steps]
    varying = None if changing is None else varying_buffers(steps, changing)
    selected: list[Step] = []
    for step in steps:
        if isinstance(step, Call) and varying is not None:
            invariant = [i for i, view in enumerate(step.reads) if view.buffer not in varying]
            step = dataclasses.replace(step, invariant=invariant)
        selected += device.specialize(step) if isinstance(step, Loop | Call) else [step]
    return selected


def _with_inner_kernels(step: Step, device: Device) -> Step:
    return step.with_blocks([_select(b, changed_by_loop(step), device) for b in step.blocks])
