"""Getting results to their targets, in place where that is safe, and only once nothing can fail."""

from collections.abc import Sequence

from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.dtypes import ITEMSIZE
from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.plan import KernelStep, Loop, Step, describe


def can_overwrite(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether `step` still works if `new`, which it writes, lies on `old`, which it reads."""
    writes = [view for view in step.writes if view.buffer is new]
    if not step.is_pointwise or len(writes) != 1 or writes[0].is_broadcast:
        return False

    def layout(view: View) -> tuple[object, ...]:
        strides = [stride for size, stride in zip(view.shape, view.strides) if size > 1]
        return ITEMSIZE[view.dtype], view.offset, strides

    return all(layout(view) == layout(writes[0]) for view in step.reads if view.buffer is old)


def deliver(steps: list[Step], moves: Sequence[tuple[View, View]], device: Device) -> list[Step]:
    """Make each source land in its target, by giving it that home or else by a closing copy.

    A target that is state keeps its old value until the last step that can fail has passed, which
    is what makes a compiled call a transaction.
    """
    first_write: dict[Buffer, int] = {}
    last_read: dict[Buffer, int] = {}
    unguarded: set[Buffer] = set()
    barrier = -1
    for time, step in enumerate(steps):
        last_read.update((view.buffer, time) for view in step.reads)
        for view in step.writes:
            first_write.setdefault(view.buffer, time)
        if not step.may_write_state:
            unguarded.update(view.buffer for view in step.writes)
        if step.may_fail:
            barrier = time

    copies: list[Step] = []
    for source, target in moves:
        written, read = first_write[source.buffer], last_read.get(target.buffer, -1)
        is_free = read < written or (
            read == written and can_overwrite(steps[read], target.buffer, source.buffer)
        )
        is_safe = written > barrier and source.buffer not in unguarded
        if is_free and (is_safe or not target.buffer.is_state):
            source.buffer.home = target.buffer, target.offset * ITEMSIZE[target.dtype]
        else:
            copy = Loop.copy(source, target)
            copy.work = describe(copy, layer="")
            copies += device.specialize(copy)
    return steps + copies


def without_idle_copies(steps: list[Step]) -> list[Step]:
    """Drop each copy whose target has been placed on its source, as that of a scatter often is."""

    def is_idle(step: Step) -> bool:
        if not isinstance(step, KernelStep) or not step.is_copy:
            return False
        (source,), (target,) = step.reads, step.writes
        return source.locate() == target.locate() and source.strides == target.strides

    for block in (block for step in steps for block in step.blocks):
        block[:] = without_idle_copies(block)
    return [step for step in steps if not is_idle(step)]
