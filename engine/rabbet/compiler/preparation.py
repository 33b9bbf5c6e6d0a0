"""Takes out of a plan the work that depends only on variables that it does not write.

That is a weight's packing, Winograd's transform of it, or the scale of a batch norm. The runtime
does such work once for each version of the weights.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from rabbet.compiler.arena import lay_out
from rabbet.compiler.hoisting import SMALL_BYTES, split_invariant
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.plan import Call, Loop, Plan, Repeat, Step, walk

# A prepared copy doubles a weight, so only this many bytes of a plan's weights get one.
MAX_COPIED_BYTES = 384 << 20
_MAX_GROWTH = 4
_ROUNDINGS = [[("cast", half)] for half in HALVES]


def _buffers(views: Iterable[View]) -> set[Buffer]:
    return {view.buffer for view in views}


def stable_state(plan: Plan, updates: int, device: Device) -> set[Buffer]:
    """The variables that are likely to be the same on the next call.

    A step that writes more than it only reads is training, and so may be whatever runs in turn
    with it, such as the other half of a GAN.
    """
    written, read = _buffers(plan.state[:updates]), _buffers(plan.state[updates:])
    is_mostly_read = sum(b.nbytes for b in written) < sum(b.nbytes for b in read)
    return read if device.prepares_weights and is_mostly_read else set()


def _is_rounding(step: Step) -> bool:
    """Whether it only rounds one array of float32 to halves, as mixed precision does a weight."""
    if not isinstance(step, Loop) or [view.dtype for view in step.reads] != ["float32"]:
        return False
    return len(step.writes) == 1 and [each[:2] for each in step.body] in _ROUNDINGS


def worth_copying(plan: Plan, stable: Collection[Buffer]) -> set[Buffer]:
    """Those of `stable`, and of their roundings, that a kernel may ask for in its own layout."""
    if any(isinstance(s, Repeat) and isinstance(s.iterations, View) for s in walk(plan.steps)):
        return set()  # Generation spends its time in the loop, and needs the memory.
    chosen, room = set[Buffer](), MAX_COPIED_BYTES
    sources = {step.writes[0].buffer: step.reads[0] for step in plan.steps if _is_rounding(step)}
    calls = (step for step in walk(plan.steps) if isinstance(step, Call))
    for view in (view for call in calls for view in call.reads):
        weight = sources.get(view.buffer, view)
        is_new = weight.buffer in stable and view.buffer not in chosen
        if is_new and weight.dtype not in HALVES and weight.buffer.nbytes <= room:
            chosen |= {weight.buffer, view.buffer}
            room -= weight.buffer.nbytes
    return chosen


def _invariant_steps(
    plan: Plan, stable: Collection[Buffer], copyable: Collection[Buffer]
) -> list[Step]:
    changing = {buffer for buffer in plan.arguments if buffer not in stable}
    changing |= _buffers(view for step in plan.steps if step.blocks for view in step.writes)
    once, always = split_invariant(plan.steps, changing)
    # A large result is kept only if a kernel asked for it.
    unfinished = {step.work for step in walk(always)}
    others = (view for step in once if step.work not in unfinished for view in step.writes)
    large = {view.buffer for view in others if view.buffer.nbytes > SMALL_BYTES}
    return split_invariant(once, large.difference(copyable))[0]


def _connected(steps: Sequence[Step]) -> list[list[Step]]:
    """Groups that share no buffer that any of them writes, each in its own order."""
    written = _buffers(view for step in steps for view in step.writes)
    leaders: dict[Buffer, Buffer] = {}

    def leader(buffer: Buffer) -> Buffer:
        while buffer in leaders:
            buffer = leaders[buffer]
        return buffer

    for step in steps:
        first, *others = set(map(leader, _buffers((*step.reads, *step.writes)) & written))
        leaders.update(dict.fromkeys(others, first))
    groups: dict[Buffer, list[Step]] = {}
    for step in steps:
        groups.setdefault(leader(step.writes[0].buffer), []).append(step)
    return list(groups.values())


def _as_plan(steps: list[Step], state: dict[Buffer, View], needed: Collection[Buffer]) -> Plan:
    sources = {v.buffer: state[v.buffer] for s in steps for v in s.reads if v.buffer in state}
    made = dict.fromkeys(v.buffer for s in steps for v in s.writes if v.buffer in needed)
    results = [View(buffer, "uint8", (buffer.nbytes,), (1,)) for buffer in made]
    return Plan(steps, list(sources.values()), [], results, arena=Buffer(0))


def _nbytes(views: Iterable[View]) -> int:
    return sum(view.buffer.nbytes for view in views)


def split_preparations(
    plan: Plan, stable: Collection[Buffer], copyable: Collection[Buffer]
) -> Plan:
    """Each large result gets a plan of its own, which the traces of other shapes can share."""
    if not stable:
        return plan
    once = _invariant_steps(plan, stable, copyable)
    moved, state = set(once), {view.buffer: view for view in plan.state}
    needed = _buffers(view for step in plan.steps if step not in moved for view in step.reads)
    preparations, small = list[Plan](), list[Step]()
    for steps in _connected(once):
        part = _as_plan(steps, state, needed)
        if _nbytes(part.results) <= SMALL_BYTES:
            small += steps
        elif _nbytes(part.results) <= _MAX_GROWTH * _nbytes(
            v for v in part.state if v.buffer in copyable
        ):
            preparations.append(part)
        else:
            moved.difference_update(steps)
    if small:
        preparations.append(_as_plan(small, state, needed))
    return dataclasses.replace(
        plan,
        steps=[step for step in plan.steps if step not in moved],
        state=[*plan.state, *(view for part in preparations for view in part.results)],
        preparations=list(map(lay_out, preparations)),
    )
