"""One trace of a function, with numbers chosen for its unknown sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rabbet.core.graph import Graph
from rabbet.core.primitive import Params, Primitive
from rabbet.core.sizes import Hints, Size, plain
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Trace
from rabbet_kernels.ir.dtypes import NUMPY, Array

MAX_COST = 1 << 22  # The most elements that a stand-in may cause an array to have.
_SMALL = 12  # Stand-ins up to this are not to blame for a large array.


class SizeChoice(NamedTuple):
    """A number for each unknown size, and what to answer some requests for values with."""

    sizes: tuple[int, ...]
    fills: tuple[tuple[int, int], ...] = ()  # (which request, the value of every element)


class TooCostlyError(Exception):
    """The stand-ins are too large for this function."""


class Trial(Trace):
    """A trace that is never run. It keeps track of which sizes came from unknown ones."""

    choice: SizeChoice
    may_guess = False
    max_nodes: float = math.inf

    def __init__(self, is_replayed: bool) -> None:
        super().__init__(is_replayed)
        self.hints: Hints = {}
        self.guesses: dict[Tensor, Array] = {}
        # The sizes of all that took real time and memory: arrays, and lists of tensors.
        self.costs = {0}

    def guess(self, tensor: Tensor) -> Array | None:
        if self.may_guess and tensor not in self.guesses:
            shape, request = tuple(map(plain, tensor.shape)), len(self.guesses)
            count = math.prod(shape)
            if count > MAX_COST and max(self.choice.sizes, default=0) > _SMALL:
                raise TooCostlyError(f"The sizes {self.choice.sizes} are too large to try.")
            self.costs.add(count)
            # Random answers end a loop, whichever answer it waits for.
            mixed = np.random.default_rng(request).integers(
                2 if tensor.dtype == "bool" else 4, size=999
            )
            values = np.array(dict(self.choice.fills).get(request, mixed)).astype(
                NUMPY[tensor.dtype]
            )
            self.guesses[tensor] = np.tile(values, count // values.size + 1)[:count].reshape(shape)
        return self.guesses.get(tensor)

    def other_answers(self) -> Iterator[SizeChoice]:
        """This choice with one request for values answered otherwise, the latest request first."""
        for request, values in reversed(list(enumerate(self.guesses.values()))):
            earlier = tuple(pair for pair in self.choice.fills if pair[0] < request)
            for fill in (0, 1) if values.dtype == bool else (0, 1000, -1000):
                if np.any(values != np.array(fill).astype(values.dtype)):
                    yield self.choice._replace(fills=(*earlier, (request, fill)))

    def apply(
        self, primitive: Primitive, inputs: Sequence[Tensor], params: Params, specs: list[Spec]
    ) -> list[Tensor]:
        if len(self.nodes) > self.max_nodes:
            raise TooCostlyError(f"The sizes {self.choice.sizes} are too large to try.")
        self.costs.update([len(specs)], (plain(x.size) for x in inputs if not x.is_traced))
        for graph in params.get("graphs", ()):
            self._count_constants(graph)
        if sizes := [n for x in inputs for n in x.shape if type(n) is Size]:
            fixed = {n for x in inputs for n in x.shape if type(n) is int}
            specs = [_with_origins(spec, sizes, fixed) for spec in specs]
        return super().apply(primitive, inputs, params, specs)

    def _count_constants(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.costs.update(x.constant.size for x in node.inputs if x.constant is not None)
            for inner in node.subgraphs:
                self._count_constants(inner)


def _with_origins(spec: Spec, sizes: list[Size], fixed: set[int]) -> Spec:
    """Shape rules lose track in `range` and NumPy. A size that is new in the output is put down to
    the inputs' sizes of that value or, if there are none, to those that have gone."""
    if all(type(n) is Size or n in fixed for n in spec.shape):
        return spec
    values = [plain(n) for n in spec.shape]
    known = [(plain(n), n.unknowns) for n in sizes]
    gone = [unknowns for value, unknowns in known if value not in values]

    def restore(n: int) -> int:
        if type(n) is Size or n in fixed:
            return n
        origins = [unknowns for value, unknowns in known if value == n] or gone
        return Size(n, frozenset().union(*origins), sizes[0].hints) if origins else n

    return Spec(tuple(map(restore, spec.shape)), spec.dtype)
