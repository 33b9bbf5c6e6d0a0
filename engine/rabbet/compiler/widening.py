"""Gives a prediction under mixed precision the kernels and the prepared weights of float32.

The halves around a product are kept in buffers of float32. They are rounded all the same: by the
loop that writes an operand, and by each loop that reads the result. Training leaves them narrow,
since it must keep them all for the backward pass. So does a device that is quicker on them.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from rabbet.compiler.preparation import stable_state, worth_copying
from rabbet_kernels.common.device import Device
from rabbet_kernels.common.expansion import contiguous, without_broadcast
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.narrow import Coding
from rabbet_kernels.ir.plan import Call, Instruction, Loop, Plan, Result, Step


def widen_products(plan: Plan, updates: int, device: Device) -> Plan:
    is_training = any(len(view.shape) > 1 for view in plan.state[:updates])
    if is_training or not any(view.dtype in HALVES for s in plan.steps for view in s.reads):
        return plan
    stable = stable_state(plan, updates, device)
    if not (copyable := worth_copying(plan, stable)):
        return plan
    plan = plan.with_steps([*_with_weights_rounded_first(plan, copyable)])
    copyable = worth_copying(plan, stable)  # Now with those roundings.
    calls = {
        step
        for step in plan.steps
        if isinstance(step, Call) and step.op in device.epilogue_ops
        if step.reads[0].size and step.reads[-1].dtype in HALVES
        if step.writes[0].dtype not in device.quick_halves
        if all(view.buffer in copyable for view in step.reads[1:])
    }
    if not any(call.reads[1:] for call in calls):  # Pooling alone is not worth it.
        return plan
    widening = _Widening(calls, _must_stay_narrow(plan, calls))
    return plan.with_steps([part for step in plan.steps for part in widening.of_step(step)])


def _rounding_of(step: Step) -> str | None:
    """The half, if this is a `narrow_matmul` that rounds float32 weights to it as it reads them."""
    if not isinstance(step, Call) or step.op != "narrow_matmul" or step.reads[1].dtype != "float32":
        return None
    return next((half for half in HALVES if step.params["coding"] == Coding(half)), None)


def _with_weights_rounded_first(plan: Plan, copyable: Collection[Buffer]) -> Iterator[Step]:
    variables = {view.buffer: view for view in plan.state if view.buffer in copyable}
    rounded: dict[tuple[View, str], View] = {}
    for step in plan.steps:
        if (half := _rounding_of(step)) and (variable := variables.get(step.reads[1].buffer)):
            if (variable, half) not in rounded:
                rounded[variable, half] = View.fresh(variable.shape, half)
                yield Loop.copy(variable, rounded[variable, half])
            b = step.reads[1]._replace(buffer=rounded[variable, half].buffer, dtype=half)
            step = Call((step.reads[0], b), step.writes, "matmul", {}, work=step.work)
        yield step


def _must_stay_narrow(plan: Plan, calls: Collection[Step]) -> set[Buffer]:
    """What anything but those calls and plain loops has to do with, or sees in two dtypes."""
    narrow, dtypes = set(plan.arguments), dict[Buffer, str]()
    for step in plan.steps:
        is_free = step in calls or isinstance(step, Loop)
        for view in (*step.reads, *step.writes):
            is_bitcast = dtypes.setdefault(view.buffer, view.dtype) != view.dtype
            if not is_free or is_bitcast or view.buffer.constant is not None:
                narrow.add(view.buffer)
        if isinstance(step, Loop):
            narrow.update(
                v.buffer for v, result in zip(step.writes, step.results) if result.reducer
            )
    return narrow


def _halves(views: Sequence[View]) -> set[Buffer]:
    return {view.buffer for view in views if view.dtype in HALVES}


class _Widening:
    def __init__(self, calls: Collection[Step], narrow: set[Buffer]) -> None:
        operands = _halves([view for call in calls for view in call.reads])
        results = _halves([view for call in calls for view in call.writes])
        self._calls, self._unrounded = calls, results - operands - narrow
        self._wide = {old: Buffer(2 * old.nbytes) for old in (operands | results) - narrow}

    def of_step(self, step: Step) -> list[Step]:
        if isinstance(step, Loop):
            return [self._of_loop(step)]
        return self._of_call(step) if step in self._calls else [step]

    def _of_view(self, view: View) -> View:
        wide = self._wide.get(view.buffer)
        return view._replace(buffer=wide, dtype="float32") if wide else view

    def _of_call(self, call: Step) -> list[Step]:
        before, after, reads = list[Step](), list[Loop](), list(map(self._of_view, call.reads))
        for i, view in enumerate(reads):
            if view.dtype in HALVES:
                (distinct,) = contiguous([without_broadcast(view)], before, "float32")
                reads[i] = distinct.broadcast_to(view.shape)
        (result,) = call.writes
        if result.dtype in HALVES and result.buffer not in self._unrounded:
            after.append(Loop.copy(View.fresh(result.shape, "float32"), result))
            (result,) = after[0].reads
        wide = dataclasses.replace(call, reads=tuple(reads), writes=(self._of_view(result),))
        return [*before, wide, *map(self._of_loop, after)]

    def _of_loop(self, loop: Loop) -> Loop:
        if not any(view.buffer in self._wide for view in (*loop.reads, *loop.writes)):
            return loop
        body, registers = list[Instruction](), list(range(len(loop.reads)))

        def append(op: str, dtype: str, *operands: int) -> int:
            body.append(Instruction(op, dtype, operands))
            return len(loop.reads) + len(body) - 1

        for i, view in enumerate(loop.reads):
            if view.buffer in self._unrounded:
                registers[i] = append("cast", view.dtype, i)
        for op, dtype, operands in loop.body:
            registers.append(append(op, dtype, *(registers[i] for i in operands)))
        reads, writes = (tuple(map(self._of_view, views)) for views in (loop.reads, loop.writes))
        results = [Result(registers[i], reducer) for i, reducer in loop.results]
        if not body and reads[0].dtype != writes[0].dtype and len(reads) == len(writes) == 1:
            results = [Result(append("cast", writes[0].dtype, 0))]  # It is no plain copy now.
        return Loop(reads, writes, loop.shape, tuple(body), tuple(results), work=loop.work)
