"""Finds a program its variables, and the weights that are prepared from them."""

from __future__ import annotations

import array
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rabbet.core.state import Cell
from rabbet.core.tensors import Tensor
from rabbet_kernels.common.device import Device, Use
from rabbet_kernels.common.program import Addresses
from rabbet_kernels.ir.plan import Plan

_serial_of, _version_of = operator.attrgetter("stored.serial"), operator.attrgetter("version")
_WORTH_MAKING_ROOM = 8 << 20
_NOTHING = Tensor.holding(np.empty(0, np.uint8))


class _Bound(NamedTuple):
    latest_change: int | None
    serials: list[int]
    addresses: Addresses


class Binding:
    """Where a plan's state lies on its device. Of `cells`, it writes the first `written`."""

    def __init__(self, plan: Plan, cells: Sequence[Cell], written: int, device: Device) -> None:
        for cell in cells:
            cell.note_bound()
        cell_of = {view.buffer: cell for view, cell in zip(plan.state, cells)}
        self._prepared = [
            _prepared(part, [cell_of[view.buffer] for view in part.state], device)
            for part in plan.preparations
        ]
        if sum(part.new_bytes for part in self._prepared) >= _WORTH_MAKING_ROOM:
            device.workspaces.free_idle()  # Often that of a training run which has ended.
        self._sources = [cell for part in self._prepared for cell in part.sources]
        self._versions: list[int] | None = None
        self.cells = [*cells, *(cell for part in self._prepared for cell in part.results)]
        self._written, self._device = written, device
        count = len(self.cells)
        self._last = _Bound(None, [-1] * count, array.array("q", [0] * count))

    def current(self) -> Addresses:
        """For a caller that holds a claim on the variables.

        Only what has changed since the last call is prepared or looked up again.
        """
        latest_change, last = Cell.latest_change, self._last
        if latest_change == last.latest_change:
            return last.addresses
        if self._prepared and (versions := [*map(_version_of, self._sources)]) != self._versions:
            for part in self._prepared:
                part.refresh()
            self._versions = versions
        serials, addresses = [*map(_serial_of, self.cells)], last.addresses
        if serials != last.serials:
            addresses = addresses[:]
            for i, serial in enumerate(last.serials):
                if serials[i] != serial:
                    stored = self.cells[i].place(self._device, writable=i < self._written)
                    serials[i], addresses[i] = stored.serial, self._device.address_of(stored.array)
        self._last = _Bound(latest_change, serials, addresses)
        return addresses


class _Prepared:
    """The results of one of a plan's preparations, kept in cells of their own."""

    def __init__(self, plan: Plan, sources: Sequence[Cell], device: Device) -> None:
        self._program = device.load(plan, Use.PREPARATION)
        self._binding = Binding(plan, sources, 0, device)
        self._versions: list[int] | None = None
        self.sources = sources
        self.new_bytes = sum(view.buffer.nbytes for view in plan.results)  # Until it first runs.
        self.results = [Cell(_NOTHING) for _ in plan.results]

    def refresh(self) -> None:
        """Two threads may do this at once. Each makes the same values, in memory of its own."""
        if (versions := [*map(_version_of, self.sources)]) != self._versions:
            addresses = self._binding.current()
            for cell, result in zip(self.results, self._program.run(addresses, [])):
                cell.store(Tensor.holding(result))
            self._versions, self.new_bytes = versions, 0


def _prepared(plan: Plan, sources: Sequence[Cell], device: Device) -> _Prepared:
    """Programs that prepare the same variables in the same way share the results."""
    if not sources:
        return _Prepared(plan, sources, device)
    known = sources[0].derived
    key: Hashable = device, *map(id, sources), plan.fingerprint()
    if key not in known or (prepared := known[key]()) is None:
        for dead in [other for other, reference in known.copy().items() if reference() is None]:
            known.pop(dead, None)
        known[key] = weakref.ref(prepared := _Prepared(plan, sources, device))
    return prepared
