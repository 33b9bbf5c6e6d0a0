"""What is known of a tensor before it is computed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rabbet_kernels.ir.dtypes import ITEMSIZE, Array, Shape


class Spec(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


@dataclass(eq=False, slots=True)
class Value:
    """An edge of a graph: an input, a constant, or the output of a node."""

    shape: Shape
    dtype: str
    constant: Array | None = None

    @property
    def nbytes(self) -> int:
        return Spec(self.shape, self.dtype).nbytes
