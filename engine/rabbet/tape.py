"""Reverse-mode differentiation. One tape serves eager and traced code, and tapes nest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rabbet.accumulation import Accumulator
from rabbet.context import context
from rabbet.dtypes import INEXACT
from rabbet.primitive import Params, Primitive
from rabbet.tensors import Tensor


class _Entry(NamedTuple):
    primitive: Primitive
    inputs: Sequence[Tensor]
    params: Params
    outputs: Sequence[Tensor]
    layer: str


class Tape:
    is_replayed = False

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self.tracked = set(sources)
        self._entries: list[_Entry] = []

    def follows(self, x: Tensor) -> bool:
        return x in self.tracked

    def record(
        self,
        primitive: Primitive,
        inputs: Sequence[Tensor],
        params: Params,
        outputs: Sequence[Tensor],
    ) -> None:
        if primitive.is_differentiable and not self.tracked.isdisjoint(inputs):
            self.tracked.update(x for x in outputs if x.dtype in INEXACT)
            self._entries.append(_Entry(primitive, inputs, params, outputs, context.layer))

    def gradients(
        self, seeds: Iterable[tuple[Tensor, Tensor]], sources: Sequence[Tensor]
    ) -> list[Tensor]:
        """The gradient of each source, given pairs of an output and its gradient.

        The rules apply primitives, so an enclosing tape or trace records them in turn.
        """
        grads = Accumulator()

        def accumulate(pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
            for x, grad in pairs:
                if grad is not None and x in self.tracked:
                    grads.add(x, grad)

        accumulate(seeds)
        with context.using(layer=context.layer):
            # Popping frees each entry's tensors as soon as they are done with.
            while self._entries:
                primitive, inputs, params, outputs, context.layer = self._entries.pop()
                if any(x in grads for x in outputs):
                    if grads.pass_patches(primitive, inputs, params, outputs[0]):
                        continue
                    wanted = [x in self.tracked for x in inputs]
                    upstream = [grads.pop(x) for x in outputs]
                    found = primitive.pull_back(wanted, upstream, outputs, inputs, params)
                    accumulate(zip(inputs, found))
        return [grads.total(x) for x in sources]


@contextlib.contextmanager
def recording(sources: Iterable[Tensor]) -> Iterator[Tape]:
    tape = Tape(sources)
    with context.using(tapes=(*context.tapes, tape)):
        yield tape


def is_tracked(x: Tensor) -> bool:
    return any(tape.follows(x) for tape in context.tapes)
