"""Running a traced function on the chosen executor, from any number of threads at once."""

from collections.abc import Callable, Sequence

from rabbet.compiler.pipeline import finish_plan
from rabbet.core.context import context
from rabbet.core.errors import OutgrownError
from rabbet.core.locks import Claim, claiming
from rabbet.core.state import Cell, begin_write, transaction
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Traced
from rabbet.runtime import devices
from rabbet.runtime.bindings import Binding
from rabbet.runtime.blueprints import Draft
from rabbet.runtime.proving import compile_proven
from rabbet.runtime.stopwatch import active_stopwatch
from rabbet_kernels.common.device import Device, Use
from rabbet_kernels.common.program import Storage, on_host
from rabbet_kernels.errors import DeviceError
from rabbet_kernels.ir.plan import KernelStep, Plan

# Its results are new arrays.
Runner = Callable[[Sequence[Storage]], Sequence[Storage]]


class _NumpyRunner:
    def __init__(self, traced: Traced) -> None:
        self._traced, self._written = traced, traced.cells[: traced.written]
        self.cells = traced.cells

    def run(self, arrays: Sequence[Storage]) -> list[Storage]:
        graph, cells, written = self._traced
        # A new value may be a view of an argument, which its owner is free to change later.
        arguments = [Tensor.holding(on_host(x).copy()) for x in arrays]
        with context.using(on_numpy=True):
            outputs = graph.replay([*(cell.read() for cell in cells), *arguments])
        with transaction():
            for cell, value in zip(self._written, outputs):
                cell.write(value)
        return [x.array.copy() for x in outputs[written:]]


class _DeviceRunner:
    def __init__(
        self, plan: Plan, cells: Sequence[Cell], written: int, device: Device, use: Use = Use.STEP
    ) -> None:
        self._plan, self._program = plan, device.load(plan, use)
        self._binding = Binding(plan, cells, written, device)
        self._written, self.cells = cells[:written], self._binding.cells
        # Such a call is made again eagerly, so its error cannot come late.
        checks = (step.checks for step in self._plan.all_steps() if isinstance(step, KernelStep))
        self._may_outgrow = any(call and OutgrownError in call.params.values() for call in checks)

    def run(self, arrays: Sequence[Storage]) -> Sequence[Storage]:
        if watch := active_stopwatch.get():
            watch.prepare(self._plan, self._written)
        if self._written:
            begin_write(self._written)
        addresses = self._binding.current()
        if watch:
            results, watch.seconds_in_plans = self._program.run_timed(
                addresses, arrays, watch.steps
            )
            return results
        return self._program.run(addresses, arrays, self._may_outgrow or not context.runs_ahead)


def _runner(traced: Traced, executor: devices.Executor, use: Use) -> _DeviceRunner | _NumpyRunner:
    if executor.name != "numpy":
        try:
            (graph, cells, written), device = traced, devices.open_device(executor)
            plan = compile_proven(graph, len(cells), written, device)
            return _DeviceRunner(plan, cells, written, device, use)
        except DeviceError as error:
            if executor.is_forced or executor.gpu:
                raise
            devices.give_up(executor.name, error)
    return _NumpyRunner(traced)


def _under_claim(runner: _DeviceRunner | _NumpyRunner, written: Sequence[Cell]) -> Runner:
    return claiming(Claim.on(runner.cells, written), runner.run)


def make_runner(traced: Traced, executor: devices.Executor, use: Use = Use.STEP) -> Runner:
    return _under_claim(_runner(traced, executor, use), traced.cells[: traced.written])


def runner_from_draft(draft: Draft) -> Runner:
    (plan, cells, written, _), cpu = draft, devices.cpu()
    runner = _DeviceRunner(finish_plan(plan, written, cpu), cells, written, cpu)
    return _under_claim(runner, cells[:written])
