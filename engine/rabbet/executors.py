"""Choosing what runs compiled functions, and falling back to NumPy."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rabbet.compiler.pipeline import compile_graph
from rabbet.graph import Graph
from rabbet.state import Cell, device_lock
from rabbet.tensors import Tensor
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.device import Device
from rabbet_kernels.dtypes import Array
from rabbet_kernels.errors import DeviceError

EXECUTORS = ("c", "numpy")

Runner = Callable[[Sequence[Array]], list[Array]]


class Traced(NamedTuple):
    """The graph takes the value of each of `cells`, then the arguments. It returns a new value
    for each of the first `written` cells, then the results."""

    graph: Graph
    cells: tuple[Cell, ...]
    written: int


def _run_on_numpy(traced: Traced, arrays: Sequence[Array]) -> list[Array]:
    # A result may be a view of an argument, which its owner is free to change later.
    arguments = [Tensor.holding(array.copy()) for array in arrays]
    outputs = traced.graph.replay([*(cell.read() for cell in traced.cells), *arguments])
    for cell, value in zip(traced.cells[: traced.written], outputs):
        cell.write(value)
    return [x.array for x in outputs[traced.written :]]


class _DeviceRunner:
    def __init__(self, traced: Traced, device: Device) -> None:
        self._device, self._cells, self._written = device, traced.cells, traced.written
        self._results = [(x.shape, x.dtype) for x in traced.graph.outputs[traced.written :]]
        plan = compile_graph(traced.graph, traced.written, device)
        with device_lock:
            self._program = device.load(plan)
        self._bound_at = -1

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        device, cells = self._device, self._cells
        results = [device.empty(shape, dtype) for shape, dtype in self._results]
        arguments = [*map(device.place, arrays), *results]
        with device_lock:
            if self._bound_at != Cell.epoch:
                state = [cell.buffer(device, i < self._written) for i, cell in enumerate(cells)]
                self._program.bind(0, state)
                self._bound_at = Cell.epoch
            self._program.bind(len(cells), arguments)
            self._program.run()
        return results


_cpu = functools.cache(CpuDevice)
_unusable: set[str] = set()


def check_executor(name: str | None) -> None:
    if name is not None and name not in EXECUTORS:
        raise ValueError(f"Unknown executor {name!r}. Choose one of: {', '.join(EXECUTORS)}.")


def make_runner(traced: Traced, executor: str | None) -> Runner:
    """A forced executor raises if it cannot work. Otherwise NumPy takes over, with one warning."""
    forced = executor or os.environ.get("RABBET_EXECUTOR", "").strip().lower() or None
    check_executor(forced)
    if forced == "c" or (forced is None and "c" not in _unusable):
        try:
            with device_lock:
                device = _cpu()
            return _DeviceRunner(traced, device)
        except DeviceError as error:
            if forced:
                raise
            _unusable.add("c")
            warnings.warn(f"Rabbet will run on NumPy, which is much slower. {error}", stacklevel=2)
    return functools.partial(_run_on_numpy, traced)
