"""Checks each step's views, each loop and branch, and that a plan is a transaction."""

from collections.abc import Sequence

from rabbet.compiler.verifier.errors import fault
from rabbet.compiler.verifier.footprints import Footprint, root_of
from rabbet_kernels.ir.memory import Buffer, Cursor, View
from rabbet_kernels.ir.plan import Branch, Loop, Plan, Repeat, Step, Yield, walk


def verify_structure(plan: Plan) -> None:
    _Structure(plan).check_block(plan.steps, set(plan.arguments), cursors=set())
    _verify_transaction(plan)


def _bounds(buffer: Buffer) -> tuple[int, int]:
    return Footprint.of(buffer.item).span if isinstance(buffer, Cursor) else (0, buffer.nbytes)


def _is_inside(span: tuple[int, int], buffer: Buffer) -> bool:
    start, end = _bounds(buffer)
    return start <= span[0] and span[1] <= end


class _Structure:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._inputs = plan, {view.buffer for view in plan.inputs}

    def check_block(self, steps: Sequence[Step], outer: set[Buffer], cursors: set[Buffer]) -> None:
        """`outer` are the buffers that exist before `steps`, inside loops with these `cursors`."""
        known = set(outer)
        for step in steps:
            for view in (*step.reads, *step.writes):
                self._check_view(step, view, cursors)
            for view in step.writes:
                root = root_of(view.buffer)
                if view.size and (root in self._inputs or view.buffer.constant is not None):
                    raise fault(self._plan, step, "writes {}, which is read-only", view)
            self._check_kind(step)
            own = set(step.cursors) if isinstance(step, Repeat) else set()
            for block in step.blocks:
                self._check_declared(step, block, known)
                self.check_block(block, known | own, cursors | own)
            known.update(view.buffer for view in step.writes)

    def _check_view(self, step: Step, view: View, cursors: set[Buffer]) -> None:
        if not view.size:
            return
        buffer = view.buffer
        if not _is_inside(Footprint.of(view).span, buffer):
            raise fault(self._plan, step, "reaches outside the buffer of {}", view)
        while buffer.base is not None:
            base, offset = buffer.base
            if not _is_inside((offset, offset + buffer.nbytes), base):
                raise fault(self._plan, step, "uses {}, which is placed outside its base", view)
            buffer = base
        if isinstance(buffer, Cursor) and buffer not in cursors:
            raise fault(self._plan, step, "uses {} outside the loop that moves it", view)

    def _check_kind(self, step: Step) -> None:
        if isinstance(step, Loop):
            self._check_loop(step)
        elif isinstance(step, Yield):
            if [(v.shape, v.dtype) for v in step.reads] != [
                (v.shape, v.dtype) for v in step.writes
            ]:
                raise fault(self._plan, step, "has sources that do not fit its targets")
        elif isinstance(step, Branch):
            self._check_steering(step, step.reads[0])
        elif isinstance(step, Repeat):
            if isinstance(step.iterations, View):
                self._check_steering(step, step.iterations)
            operands = {view.buffer for view in (*step.reads, *step.writes)}
            for sequence in (cursor.sequence for cursor in step.cursors):
                fits = not sequence.size or _is_inside(Footprint.of(sequence).span, sequence.buffer)
                if not fits or sequence.shape[0] != step.iterations:
                    raise fault(self._plan, step, "does not fit its sequence {}", sequence)
                if sequence.buffer not in operands:
                    raise fault(self._plan, step, "does not declare its sequence {}", sequence)

    def _check_loop(self, loop: Loop) -> None:
        for view in (*loop.reads, *loop.writes):
            if view.shape != loop.shape:
                raise fault(self._plan, loop, "does not have the shape of {}", view)
        uses = [instruction.registers for instruction in loop.body]
        uses.append(tuple(result.register for result in loop.results))
        if any(max(used, default=-1) >= i for i, used in enumerate(uses, len(loop.reads))):
            raise fault(self._plan, loop, "uses a register before it is set")

    def _check_steering(self, step: Step, view: View) -> None:
        if (view.shape, view.dtype) != ((), "int32"):
            raise fault(self._plan, step, "is steered by {}, which is no int32 scalar", view)

    def _check_declared(self, step: Step, block: Sequence[Step], outer: set[Buffer]) -> None:
        """Placement and layout see what a loop or branch does only by its own reads and writes."""
        writes = {view.buffer for view in step.writes}
        operands = writes | {view.buffer for view in step.reads}
        for inner in block:
            for views, declared in ((inner.reads, operands), (inner.writes, writes)):
                for view in views:
                    if view.buffer in outer and view.buffer not in declared:
                        raise fault(self._plan, step, "does not declare its use of {}", view)


def _verify_transaction(plan: Plan) -> None:
    state = {view.buffer for view in plan.state}
    last_risk = max((i for i, step in enumerate(plan.steps) if step.may_fail), default=-1)
    for i, outermost in enumerate(plan.steps):
        for step in walk([outermost]):
            for view in step.writes:
                if not view.size or root_of(view.buffer) not in state:
                    continue
                if i <= last_risk:
                    problem = "writes a variable through {} before the last step that can fail"
                    raise fault(plan, step, problem, view)
                if not step.may_write_state:
                    problem = "would write a variable through {} even after a failure"
                    raise fault(plan, step, problem, view)
