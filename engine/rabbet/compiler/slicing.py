"""Takes a batch through several layers a slice at a time, so that what they pass on stays in cache.

The slices follow from the shapes alone, since their size can bear on the order of a sum.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from rabbet.compiler.epilogues import with_their_epilogues
from rabbet.compiler.hoisting import varying_buffers
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.dtypes import ITEMSIZE
from rabbet_kernels.ir.memory import Buffer, Cursor, View
from rabbet_kernels.ir.plan import Call, Epilogue, Loop, Plan, Step
from rabbet_kernels.ir.slices import Slices

_SLICE_BYTES = 128 << 10  # In its largest array. Launches cost little beside that much.
_WORTH_SLICING = 1 << 20  # A smaller array stays in cache as it is.
_MIN_SLICES = 8
_KEPT_PER_PASSING = 4  # The bytes that slices keep to themselves, for each that they take or give.
# Each slice fetches a step's weights again, so they must be small, or far smaller than the slice.
_SMALL_WEIGHTS, _BYTES_PER_WEIGHT = 128 << 10, 4
_MANY_ROWS = 256  # Or a product must have so many to multiply them by.
# The primitives whose first operand and result have a sample for each index of their first axis.
_BY_SAMPLE = frozenset({"matmul", "conv", "conv_input_grad", "average_pool", "max_pool"})


def slice_batch(plan: Plan, device: Device) -> Plan:
    """For a plan that does not train: a gradient would need what this lets go."""
    samples = max((view.shape[0] for view in plan.inputs if view.shape), default=0)
    if samples < _MIN_SLICES:
        return plan
    varying = varying_buffers(plan.steps, {view.buffer for view in plan.inputs})
    written = (view for step in plan.steps for view in step.writes if _is_by_sample(view, samples))
    largest = max((view.buffer.nbytes for view in written if view.buffer in varying), default=0)
    if largest < _WORTH_SLICING:
        return plan
    counts = range(_MIN_SLICES, min(samples, 2 * largest // _SLICE_BYTES) + 1)
    if not (divisors := [n for n in counts if samples % n == 0]):
        return plan
    count = min(divisors, key=lambda n: abs(largest // n - _SLICE_BYTES))

    groups = list(_groups(plan.steps, varying, count, device))
    users: dict[Buffer, set[int]] = {buffer: {-1} for buffer in plan.arguments}
    for i, (steps, _) in enumerate(groups):
        for view in (view for step in steps for view in (*step.reads, *step.writes)):
            users.setdefault(view.buffer, set()).add(i)
    sliced: list[Step] = []
    for i, (steps, can_slice) in enumerate(groups):
        own = {view.buffer for s in steps for view in s.writes if users[view.buffer] == {i}}
        sliced += [_in_slices(steps, own, count)] if can_slice and _pays(steps, own) else steps
    return plan.with_steps(sliced)


def _pays(steps: Sequence[Step], own: set[Buffer]) -> bool:
    """Whether most of what the steps move would then stay in cache."""
    products = {step.product.buffer for step in steps if isinstance(step, Epilogue)}  # They do now.
    kept = [buffer.nbytes for buffer in own - products]
    moved = {view.buffer for step in steps for view in _by_sample(step) if not _is_repeated(view)}
    passing = sum(buffer.nbytes for buffer in moved - own)
    return max(kept, default=0) >= _WORTH_SLICING and sum(kept) >= _KEPT_PER_PASSING * passing


def _is_by_sample(view: View, count: int) -> bool:
    """Whether each of `count` parts of the first axis keeps to that part of the buffer."""
    if not view.shape or not view.size or view.shape[0] % count:
        return False
    item, itemsize = view.narrow(0, 0, view.shape[0] // count), ITEMSIZE[view.dtype]
    part, (before, nbytes) = item.shape[0] * view.strides[0] * itemsize, item.reach
    start = view.offset * itemsize - before
    return part * count == view.buffer.nbytes and 0 <= start <= part - nbytes


def _is_weight(step: Step, position: int) -> bool:
    """Whether that read has no axis for the samples."""
    if not isinstance(step, Call):
        return False
    if step.op == "gather":
        return position == 0
    return position > 0 and not (step.op == "matmul" and len(step.writes[0].shape) > 2)


def _weights(step: Step) -> list[View]:
    return [view for i, view in enumerate(step.reads) if _is_weight(step, i)]


def _by_sample(step: Step) -> Sequence[View]:
    """The other reads, and the writes."""
    return *(view for i, view in enumerate(step.reads) if not _is_weight(step, i)), *step.writes


def _is_repeated(view: View) -> bool:
    return view.strides[:1] == (0,)


def _shared_reads(step: Step) -> list[View]:
    """Those that every sample reads whole."""
    return [*_weights(step), *filter(_is_repeated, step.reads)]


def _has_light_weights(step: Step, divided: Sequence[View], count: int) -> bool:
    """Whether it costs little that each slice fetches them again."""
    if isinstance(step, Call) and step.op == "gather":
        return True  # It fetches only the rows that it finds.
    if isinstance(step, Call) and math.prod(step.writes[0].shape[:-1]) >= _MANY_ROWS * count:
        return True
    weights = sum(view.buffer.nbytes for view in _shared_reads(step))
    affordable = sum(view.buffer.nbytes for view in divided) // (count * _BYTES_PER_WEIGHT)
    return weights <= max(affordable, _SMALL_WEIGHTS)


def _can_slice(step: Step, count: int, device: Device) -> bool:
    if isinstance(step, Call):
        shapes = [view.shape for view in step.reads]
        is_by_sample = step.op in _BY_SAMPLE or (step.op == "gather" and step.params["axis"] == 0)
        if not (is_by_sample and device.has_kernel(step.op, step.reads[0].dtype, shapes)):
            return False
    elif not isinstance(step, Loop):
        return False
    divided = [view for view in _by_sample(step) if view in step.writes or not _is_repeated(view)]
    is_light = _has_light_weights(step, divided, count)
    return is_light and all(_is_by_sample(view, count) for view in divided)


def _groups(
    steps: Sequence[Step], varying: Collection[Buffer], count: int, device: Device
) -> Iterator[tuple[list[Step], bool]]:
    """The steps in a valid order, as runs that can be sliced together and others that cannot."""
    run, written, whole = list[Step](), set[Buffer](), set[Buffer]()
    for unit in with_their_epilogues(steps):
        views = [view for step in unit for view in (*step.reads, *step.writes)]
        if isinstance(unit[0], Loop) and not any(view.buffer in varying for view in views):
            yield unit, False  # Work on weights alone goes ahead of the run.
            continue
        shared = {view.buffer for step in unit for view in _shared_reads(step)}
        made = {view.buffer for step in unit for view in step.writes}
        fits = shared.isdisjoint(made) and all(_can_slice(step, count, device) for step in unit)
        if not (fits and shared.isdisjoint(written) and made.isdisjoint(whole)):
            yield run, True
            run, written, whole = [], set(), set()
        if fits:
            run, written, whole = [*run, *unit], written | made, whole | shared
        else:
            yield unit, False
    yield run, True


def _in_slices(steps: Sequence[Step], own: Collection[Buffer], count: int) -> Slices:
    """Each of `own`, which no other step uses, shrinks to one slice."""
    parts: dict[Buffer, Buffer] = {}

    def part_of(buffer: Buffer) -> Buffer:
        if buffer not in parts:
            nbytes = buffer.nbytes // count
            sequence = View(buffer, "uint8", (count, nbytes), (nbytes, 1))
            parts[buffer] = Buffer(nbytes) if buffer in own else Cursor(sequence)
        return parts[buffer]

    def narrowed(view: View) -> View:
        buffer = view.buffer if _is_repeated(view) else part_of(view.buffer)
        return view.narrow(0, 0, view.shape[0] // count)._replace(buffer=buffer)

    def for_one_slice(step: Step) -> Step:
        reads = (x if _is_weight(step, i) else narrowed(x) for i, x in enumerate(step.reads))
        writes = map(narrowed, step.writes)
        part = dataclasses.replace(step, reads=tuple(reads), writes=tuple(writes))
        if isinstance(part, Loop):
            part.shape = part.writes[0].shape
        if isinstance(part, Epilogue):
            part.product = part.reads[step.reads.index(part.product)]
        return part

    body = list(map(for_one_slice, steps))
    made = {view.buffer for step in steps for view in step.writes}
    reads = (view for step in steps for view in step.reads if view.buffer not in made)
    writes = (view for step in steps for view in step.writes if view.buffer not in own)
    cursors = (part for part in parts.values() if isinstance(part, Cursor))
    return Slices(tuple(reads), tuple(writes), body, count, tuple(cursors))
