"""Lets traced branches and loops assign variables inside a `StatelessScope`.

That scope is a plain mapping, so it would keep whatever the last branch to be traced wrote. For
the length of a branch or loop, its values move into cells, which the engine knows how to carry.
"""

import contextlib
from collections.abc import Iterator

from keras.src.backend.common.stateless_scope import StatelessScope, get_stateless_scope

import rabbet
from keras_rabbet.src.variable import Variable, stored_value
from rabbet import Tensor
from rabbet.core.context import context
from rabbet.core.state import Cell, Frame, transaction


class _LiftedScope(StatelessScope):
    def __init__(self, outer: StatelessScope, frame: Frame) -> None:
        super().__init__(collect_losses=outer.collect_losses)
        self.losses = outer.losses
        self.cells: dict[int, tuple[Variable, Cell]] = {}
        self._outer, self._frame = outer, frame
        self._surroundings = {"trace": context.trace, "frame": frame.parent, "tapes": context.tapes}

    def _cell_of(self, variable: Variable) -> Cell:
        if id(variable) not in self.cells:
            with context.using(**self._surroundings):
                value = stored_value(variable, self._outer)
            with context.outside_traces():
                cell = Cell(rabbet.zeros(value.shape, value.dtype))
            self._frame.values[cell] = value
            self.cells[id(variable)] = variable, cell
        return self.cells[id(variable)][1]

    def get_current_value(self, variable: Variable) -> Tensor:
        return self._cell_of(variable).read()

    def add_update(self, update: tuple[Variable, Tensor]) -> None:
        self._cell_of(update[0]).write(update[1])


@contextlib.contextmanager
def lifted_scope(always: bool = False) -> Iterator[None]:
    """`always` is for a function that traces even when it is called eagerly."""
    outer = get_stateless_scope()
    if outer is None or (context.trace is None and not always):
        yield
        return
    with transaction() as frame:
        with _LiftedScope(outer, frame) as lifted:
            yield
        cells = lifted.cells.values()
        updates = [(v, frame.written.pop(cell)) for v, cell in cells if cell in frame.written]
    for update in updates:
        outer.add_update(update)
