"""Running a traced function, or one eager op, on the chosen executor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.compiler.pipeline import compile_graph
from rabbet.core.context import context
from rabbet.core.graph import Graph, Node, Value
from rabbet.core.primitive import Params, Primitive
from rabbet.core.state import Cell, transaction
from rabbet.core.tensors import Spec, Tensor
from rabbet.core.trace import Traced
from rabbet.runtime import devices
from rabbet_kernels.common.device import Device, Program, Storage, device_lock, on_host
from rabbet_kernels.errors import DeviceError

Runner = Callable[[Sequence[Storage]], Sequence[Storage]]


def _run_on_numpy(traced: Traced, arrays: Sequence[Storage]) -> list[Storage]:
    # A result may be a view of an argument, which its owner is free to change later.
    arguments = [Tensor.holding(on_host(array).copy()) for array in arrays]
    with context.using(place="cpu"):
        outputs = traced.graph.replay([*(cell.read() for cell in traced.cells), *arguments])
    with transaction():
        for cell, value in zip(traced.cells[: traced.written], outputs):
            cell.write(value)
    return [x.array for x in outputs[traced.written :]]


class _DeviceRunner:
    def __init__(self, traced: Traced, device: Device) -> None:
        self._device, self._cells, self._written = device, traced.cells, traced.written
        with device_lock:
            plan = compile_graph(traced.graph, len(traced.cells), traced.written, device)
            self._plan, self._program = plan, device.load(plan)
        self._bound_at = -1

    def _bind(self) -> None:
        cells = enumerate(self._cells)
        self._program.bind([cell.buffer(self._device, i < self._written) for i, cell in cells])
        self._bound_at = Cell.epoch

    def __call__(self, arrays: Sequence[Storage]) -> Sequence[Storage]:
        with device_lock:
            if watch := context.stopwatch:
                watch.prepare(self._plan, self._cells[: self._written])
            if self._bound_at != Cell.epoch:
                self._bind()
            if watch:
                results, watch.seconds_in_plans = self._program.run_timed(arrays, watch.steps)
                return results
            return self._program.run(arrays, wait=not context.runs_ahead)


def make_runner(traced: Traced, target: devices.Target) -> Runner:
    if target.executor != "numpy":
        try:
            return _DeviceRunner(traced, devices.open_device(target))
        except DeviceError as error:
            if target.is_forced or target.gpu:
                raise
            devices.give_up(target.executor, error)
    return functools.partial(_run_on_numpy, traced)


@functools.lru_cache(maxsize=2048)
def _single_op(
    device: Device,
    primitive: Primitive,
    params: tuple[tuple[str, Any], ...],
    inputs: tuple[Spec, ...],
    outputs: tuple[Spec, ...],
) -> Program:
    given, made = (tuple(Value(*spec) for spec in specs) for specs in (inputs, outputs))
    graph = Graph(given, (Node(primitive, given, dict(params), made, layer=""),), made)
    return device.load(compile_graph(graph, 0, 0, device), is_step=False)


def run_eagerly(
    device: Device,
    primitive: Primitive,
    inputs: Sequence[Tensor],
    params: Params,
    specs: list[Spec],
) -> list[Tensor]:
    """One primitive on a GPU, through the same kernels as a compiled step."""
    arrays = [x.storage_on(device) for x in inputs]
    if primitive.name == "reshape":
        return [Tensor.holding(arrays[0].reshape(specs[0].shape))]
    key = tuple(params.items()), tuple(x.spec for x in inputs), tuple(specs)
    # No comprehension in here: on Python 3.12.3, an interrupt in one can skip the lock's release.
    with device_lock:
        results = _single_op(device, primitive, *key).run(arrays)
    return [Tensor.holding(array) for array in results]
