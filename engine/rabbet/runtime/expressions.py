"""Eager element-wise ops on large arrays, which wait to run as one loop until a result is needed.

None of them can raise, and a loop gives an op the same bits whatever else it holds. So nothing but
the time shows when they ran.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rabbet.core.primitive import Elementwise, Params
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.runtime.eager_plans import Op, run_ops
from rabbet_kernels.common.device import Device
from rabbet_kernels.common.program import Storage

_MOST_OPS = 32
_MOST_HELD = 4.5  # The memory that a waiting result keeps alive, as a multiple of its own.
_MOST_RECOMPUTED = 2  # After that, a costly op's result is stored on the way to another.


class Expression:
    """It takes no lock. Threads that need it at the same time each compute the same values."""

    def __init__(
        self,
        device: Device,
        primitive: Elementwise,
        inputs: Sequence[Tensor],
        params: Params,
        spec: Spec,
    ) -> None:
        self._device, self._primitive, self._spec = device, primitive, spec
        self._params, self._runs = tuple(params.items()), 0
        # By id: the ops that wait with this one, and the bytes of each array that they keep alive.
        self._ops: set[int] = {id(self)}
        self._held: dict[int, int] = {}
        self._state: tuple[Expression | Storage, ...] | Storage = tuple(map(self._operand, inputs))

    def _operand(self, x: Tensor) -> Expression | Storage:
        if isinstance(waiting := x.expression, Expression) and isinstance(waiting._state, tuple):
            self._ops |= waiting._ops
            self._held |= waiting._held
            return waiting
        array = x.array
        owner = array.base if isinstance(array.base, np.ndarray) else array
        self._held[id(owner)] = owner.nbytes
        return array

    @property
    def may_wait(self) -> bool:
        nbytes = self._spec.nbytes
        return len(self._ops) < _MOST_OPS and sum(self._held.values()) <= _MOST_HELD * nbytes

    def _collect(self, arrays: dict[int, Storage], waiting: dict[Expression, list[int]]) -> int:
        """Adds the ops that wait, each after its operands and with their ids. Returns its own."""
        if not isinstance(state := self._state, tuple):
            return _note(state, arrays)
        if self not in waiting:
            waiting[self] = [
                x._collect(arrays, waiting) if isinstance(x, Expression) else _note(x, arrays)
                for x in state
            ]
        return id(self)

    def compute(self) -> Storage:
        arrays: dict[int, Storage] = {}
        waiting: dict[Expression, list[int]] = {}
        if (own := self._collect(arrays, waiting)) in arrays:
            return arrays[own]
        places = {key: i for i, key in enumerate([*arrays, *map(id, waiting)])}
        ops, stored = [], []
        for x, operands in waiting.items():
            positions = tuple(map(places.__getitem__, operands))
            ops.append(Op(x._primitive, x._params, positions, (x._spec,)))
            x._runs += 1
            if x is self or (x._runs > _MOST_RECOMPUTED and not x._primitive.is_cheap):
                stored.append(x)
        wanted = tuple(places[id(x)] for x in stored)
        results = run_ops(self._device, [*arrays.values()], tuple(ops), wanted)
        for x, result in zip(stored, results):
            x._state = result
        return results[-1]


def _note(array: Storage, arrays: dict[int, Storage]) -> int:
    arrays[id(array)] = array
    return id(array)
