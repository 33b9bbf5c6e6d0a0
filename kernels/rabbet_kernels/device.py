"""What the engine asks of a device that runs plans."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from rabbet_kernels.dtypes import Array, Shape
from rabbet_kernels.plan import Call, Loop, Plan, Step


class Program(ABC):
    """A plan, ready to run. A device's programs share an arena, so run one at a time."""

    @abstractmethod
    def bind(self, first: int, arrays: Sequence[Array]) -> None:
        """Set the plan's arguments from position `first` on. The caller keeps them alive."""

    @abstractmethod
    def run(self) -> None:
        """Run the plan. An error stops it at the step that failed."""


class Device(ABC):
    @abstractmethod
    def empty(self, shape: Shape, dtype: str) -> Array:
        """Memory for one result."""

    @abstractmethod
    def place(self, array: Array, *, copy: bool = False) -> Array:
        """`array` in a form that a program can bind."""

    @abstractmethod
    def can_fuse(self, op: str, dtypes: Sequence[str]) -> bool:
        """Whether a `Loop` may hold `op`, given the dtypes of its inputs and its output."""

    @abstractmethod
    def specialize(self, step: Loop | Call) -> list[Step]:
        """The launches that carry out `step`. They may use fresh buffers of their own."""

    @abstractmethod
    def load(self, plan: Plan) -> Program:
        """Compile the kernels of `plan`, or raise `DeviceError`."""
