"""Reverse-mode differentiation. One tape serves eager and traced code, and tapes nest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rabbet.core.context import context
from rabbet.core.dtypes import INEXACT
from rabbet.core.primitive import Params, Primitive
from rabbet.core.tensors import Tensor
from rabbet.transforms.accumulation import Accumulator


class TapeEntry(NamedTuple):
    primitive: Primitive
    inputs: Sequence[Tensor]
    params: Params
    outputs: Sequence[Tensor]
    layer: str


class Tape:
    is_replayed = False

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self.tracked = set(sources)
        self._entries: list[TapeEntry] = []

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
            self._entries.append(TapeEntry(primitive, inputs, params, outputs, context.layer))

    def note_exit(self, x: Tensor, is_number: bool) -> None:
        """The values of `x` have been handed to outside code."""

    def note_return(self, x: Tensor) -> None:
        """`x` has been made from outside data."""

    def _skip(self, entry: TapeEntry) -> None:
        """No gradient has reached this entry."""

    def gradients(
        self, seeds: Iterable[tuple[Tensor, Tensor]], sources: Sequence[Tensor]
    ) -> list[Tensor]:
        """The gradient of each source, given pairs of an output and its gradient."""
        return list(map(self.backward(seeds).total, sources))

    def backward(self, seeds: Iterable[tuple[Tensor, Tensor]]) -> Accumulator:
        """The rules apply primitives, so an enclosing tape or trace records them in turn."""
        grads = Accumulator()

        def accumulate(pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
            for x, grad in pairs:
                if grad is not None and x in self.tracked:
                    grads.add(x, grad)

        accumulate(seeds)
        with context.using(layer=context.layer):
            # Popping frees each entry's tensors as soon as they are done with.
            while self._entries:
                entry = primitive, inputs, params, outputs, context.layer = self._entries.pop()
                if not any(x in grads for x in outputs):
                    self._skip(entry)
                elif not grads.pass_patches(primitive, inputs, params, outputs[0]):
                    wanted = [x in self.tracked for x in inputs]
                    needs_all = not primitive.takes_missing
                    upstream = [grads.pop(x) if needs_all or x in grads else None for x in outputs]
                    found = primitive.pull_back(wanted, upstream, outputs, inputs, params)
                    accumulate(zip(inputs, found))
        return grads


@contextlib.contextmanager
def recording(sources: Iterable[Tensor]) -> Iterator[Tape]:
    tape = Tape(sources)
    with context.using(tapes=(*context.tapes, tape)):
        yield tape


def is_tracked(x: Tensor) -> bool:
    return any(tape.follows(x) for tape in context.tapes)
