"""The mutable counterpart of a tensor."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rabbet.core.context import context
from rabbet.core.errors import shape_error
from rabbet.core.state import Cell
from rabbet.core.tensors import Tensor, TensorLike
from rabbet.ops.creation import tensor


class Variable(TensorLike):
    """A value that can be assigned, also inside `jit`. Its shape and dtype never change."""

    def __init__(self, value: Any, dtype: Any = None) -> None:
        self._cell = Cell(tensor(value, dtype))
        self.shape, self.dtype = self._cell.spec

    def __rabbet_variable__(self) -> Tensor:
        """The tensor that every read of the variable starts from. Keras's variables have it too."""
        return self._cell.read()

    def __rabbet_tensor__(self) -> Tensor:
        return self.value

    @property
    def value(self) -> Tensor:
        """The current value. Later assignments do not change it."""
        note_read(self)
        return self._cell.read()

    def assign(self, value: Any) -> None:
        new = tensor(value, self.dtype)
        if new.shape != self.shape:
            problem = f"a variable of shape {self.shape} cannot take a value of shape {new.shape}."
            raise shape_error("assign", problem)
        self._cell.assign(new)

    def assign_add(self, value: Any) -> None:
        self.assign(self + value)

    def assign_sub(self, value: Any) -> None:
        self.assign(self - value)

    def __repr__(self) -> str:
        return f"Variable({self._cell.read_stored()!r})"


def is_variable(x: Any) -> bool:
    return hasattr(x, "__rabbet_variable__")


def note_read(variable: Any) -> None:
    for found in context.variable_readers:
        found[id(variable)] = variable


@contextlib.contextmanager
def reading_variables() -> Iterator[dict[int, Any]]:
    """Collects the variables that a block reads, by id and in order."""
    found: dict[int, Any] = {}
    with context.using(variable_readers=(*context.variable_readers, found)):
        yield found
