"""Adds up the gradients of each tensor, without making a whole one for each part that was read.

The gradient of a lookup or a slice is zero but for a patch. Patches wait here, and go in together.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rabbet.core.primitive import PRIMITIVES, Params, Primitive
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import cast, zeros, zeros_like
from rabbet.ops.indexing import gather, scatter
from rabbet.ops.shapes import concatenate, reshape
from rabbet_kernels.ir.dtypes import Shape

# Up to this many slices are padded with zeros and added, which fuses with the work around it.
_FEW_SLICES = 8


class Rows(NamedTuple):
    """Zeros of `shape`, with `values` added at `positions` along `axis`."""

    shape: Shape
    values: Tensor
    positions: Tensor
    axis: int


class _Block(NamedTuple):
    """Zeros of `shape`, with `values` at `ranges`."""

    shape: Shape
    values: Tensor
    ranges: tuple[range, ...]

    def padded(self) -> Tensor:
        return PRIMITIVES["unslice"](self.values, ranges=self.ranges, shape=self.shape)


def _joined(group: Sequence[Rows]) -> Rows:
    if len(group) == 1:
        return group[0]
    shape, _, _, axis = group[0]
    before, after = shape[:axis], shape[axis + 1 :]
    values = [reshape(rows.values, (*before, rows.positions.size, *after)) for rows in group]
    positions = [reshape(rows.positions, rows.positions.size) for rows in group]
    return Rows(shape, concatenate(values, axis), concatenate(positions), axis)


def add_rows(total: Tensor, patches: Sequence[Rows]) -> Tensor:
    """`total` plus the patches, each of which may see it in a shape of its own."""
    groups = collections.defaultdict(list)
    for rows in patches:
        groups[rows.shape, rows.axis].append(rows)
    for shape, values, positions, axis in map(_joined, groups.values()):
        added = scatter(reshape(total, shape), positions, values, axis=axis, add=True)
        added = reshape(added, total.shape)
        if total.rows is not None and (shape, axis) == (total.shape, 0):
            added.rows = (*total.rows, (positions, values))
        total = added
    return total


def _merged(blocks: Sequence[_Block]) -> _Block:
    """One block for many of one shape. The axes on which they differ are scattered into as one."""
    shape, model, ranges = blocks[0]
    axes = [i for i in range(len(shape)) if any(block.ranges[i] != ranges[i] for block in blocks)]
    first, end = (axes[0], axes[-1] + 1) if axes else (0, 1)
    before, span, after = model.shape[:first], shape[first:end], model.shape[end:]
    places = [np.ravel_multi_index(np.ix_(*b.ranges[first:end]), span).ravel() for b in blocks]
    values = [reshape(b.values, (*before, len(p), *after)) for b, p in zip(blocks, places)]
    table = zeros((*before, math.prod(span), *after), model.dtype)
    positions = Tensor.holding(np.concatenate(places, dtype=np.int64))
    table = scatter(table, positions, concatenate(values, first), axis=first, add=True)
    covered = (*ranges[:first], *map(range, span), *ranges[end:])
    return _Block(shape, reshape(table, (*before, *span, *after)), covered)


def no_gradient(x: Tensor) -> Tensor:
    nothing = zeros_like(x)
    nothing.rows = ()
    return nothing


def _added(a: Tensor, b: Tensor) -> Tensor:
    total = a + b
    if a.rows is not None and b.rows is not None:
        total.rows = a.rows + b.rows
    return total


class Accumulator:
    """The gradients that a backward pass has found so far."""

    def __init__(self) -> None:
        self._whole: dict[Tensor, Tensor] = {}
        self._patches: dict[Tensor, list[Rows | _Block]] = {}
        self._waiting: collections.Counter[Tensor] = collections.Counter()  # Their elements.

    def __contains__(self, x: Tensor) -> bool:
        return x in self._whole or x in self._patches

    def add(self, x: Tensor, grad: Tensor) -> None:
        if grad.rows and grad.is_traced:  # Left unread, it is never computed.
            for positions, values in grad.rows:
                self._add_patch(x, Rows(x.shape, values, positions, 0))
        else:
            self._add_whole(x, grad)

    def total(self, x: Tensor) -> Tensor:
        if x in self._patches:
            self._settle(x)
        return self._whole[x] if x in self._whole else no_gradient(x)

    def pop(self, x: Tensor) -> Tensor:
        total = self.total(x)
        self._whole.pop(x, None)
        return total

    def pass_patches(
        self, primitive: Primitive, inputs: Sequence[Tensor], params: Params, y: Tensor
    ) -> bool:
        """Take the gradient of `y` back through `primitive` as patches, if it can go that way."""
        x, name = inputs[0], primitive.name
        patches: Sequence[Rows | _Block]
        if primitive is gather:
            patches = [Rows(x.shape, self.pop(y), inputs[1], params["axis"])]
        elif name == "slice" and 0 < y.size * _FEW_SLICES < x.size:
            patches = [_Block(x.shape, self.pop(y), params["ranges"])]
        elif y not in self._whole and name in ("reshape", "cast", "identity"):
            del self._waiting[y]
            patches = [p._replace(values=cast(p.values, x.dtype)) for p in self._patches.pop(y)]
        else:
            return False
        for patch in patches:
            self._add_patch(x, patch)
        return True

    def _add_whole(self, x: Tensor, grad: Tensor) -> None:
        self._whole[x] = _added(self._whole[x], grad) if x in self._whole else grad

    def _add_patch(self, x: Tensor, patch: Rows | _Block) -> None:
        self._patches.setdefault(x, []).append(patch)
        self._waiting[x] += patch.values.size
        if self._waiting[x] > x.size:  # By now a whole gradient is the smaller.
            self._settle(x)

    def _settle(self, x: Tensor) -> None:
        patches, groups = self._patches.pop(x), collections.defaultdict(list)
        del self._waiting[x]
        for patch in patches:
            if isinstance(patch, _Block):
                groups[patch.shape].append(patch)
        for blocks in groups.values():
            for block in blocks if len(blocks) <= _FEW_SLICES else [_merged(blocks)]:
                self._add_whole(x, reshape(block.padded(), x.shape))
        if rows := [patch for patch in patches if isinstance(patch, Rows)]:
            self._whole[x] = add_rows(self.total(x), rows)
