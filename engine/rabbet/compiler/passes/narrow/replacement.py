"""Puts `narrow_matmul` in the place of a product with decoded weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from rabbet.compiler.passes.narrow.axes import Axis, walked_axes
from rabbet.compiler.passes.narrow.matching import Decoding, Matcher
from rabbet.compiler.passes.narrow.primitive import narrow_matmul
from rabbet.compiler.rewriting import Rewriter, rewrite
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import PRIMITIVES
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import cast
from rabbet.ops.movement import reshape_primitive
from rabbet.ops.products import matmul_primitive
from rabbet.ops.shapes import broadcast_to, reshape, slice_ranges, transpose
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.dtypes import Shape
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.narrow import COLUMNS, DEPTH, Coding, NarrowProblem

_EXACT_DEPTH = (1 << 24) // (128 * 8)
_ROWS = Axis(stride=0, size=0, part_of=0)  # Names the axis that the weights lack.


def read_narrow_weights(graph: Graph, device: Device) -> Graph:
    replace = functools.partial(_replace, device)
    return rewrite(graph, {matmul_primitive: replace, reshape_primitive: _round_last})


def _round_last(rewriter: Rewriter, node: Node) -> Sequence[Tensor] | None:
    """Rounds a product's sums after a reshape, in the loop that goes on to use them."""
    rounding = rewriter.sole_producer(node.inputs[0], PRIMITIVES["cast"])
    if rounding and rewriter.producer(rounding.inputs[0], narrow_matmul):
        return rewriter.apply(rounding, rewriter.apply(node, rewriter.inputs(rounding)))
    return None


class _Layout:
    """The stored weights as a matrix, each of whose two axes is split into those of the product."""

    def __init__(self, axes: list[Axis], decoded: Shape) -> None:
        self.axes, self.stored = axes, sorted(axes, reverse=True)
        row = decoded[1] if len(decoded) == 2 else self.stored[-1].size
        self.sides = [[x for x in self.stored if (x.stride < row) == i] for i in (False, True)]
        # A kernel takes the innermost axis of each side. The others are its batch.
        self.inner = {side[-1].part_of: side[-1] for side in self.sides if side}
        self.batch = [x for x in self.stored if x not in self.inner.values()]

    def role(self, side: int) -> int:
        return self.sides[side][-1].part_of

    def arranged(self, x: Tensor, axes: Sequence[Axis], last: Sequence[Axis]) -> Tensor:
        """`x`, which has `axes`, with the batch's and then `last`."""
        order = [*self.batch, *last]
        present = transpose(x, [axes.index(axis) for axis in order if axis in axes])
        sizes = [x.shape[axes.index(axis)] if axis in axes else 1 for axis in order]
        batch = [axis.size for axis in self.batch]
        return broadcast_to(reshape(present, sizes), (*batch, *sizes[len(batch) :]))

    def as_weights(self, x: Tensor, axes: Sequence[Axis]) -> Tensor:
        return self.arranged(x, axes, (self.inner[DEPTH], self.inner[COLUMNS]))


def _replace(device: Device, rewriter: Rewriter, node: Node) -> Sequence[Tensor] | None:
    (left, right), (result,), matcher = node.inputs, node.outputs, Matcher(rewriter)
    weights, moves = matcher.weights(right)
    decoding = matcher.decoding(weights)
    if decoding is None or 0 in left.shape + right.shape:
        return None
    if not (axes := walked_axes(weights.shape, moves, right.shape)):
        return None
    layout, codes = _Layout(axes, weights.shape), decoding.codes
    is_plain = codes.stored is weights and weights.dtype == "float32"
    is_copied = any(axis.part_of in (DEPTH, COLUMNS) for axis in layout.batch)
    if layout.inner.keys() != {DEPTH, COLUMNS} or (is_plain and not is_copied):
        return None
    packed = layout.sides[codes.packed_axis]
    if len(packed) > 1 and packed[-1].size % codes.per_byte:
        return None

    # Floats multiply integers of 8 and 4 bits exactly, if the sum is not too long.
    is_exact_in_floats = weights.dtype == "int32" and codes.per_byte > 1
    if is_exact_in_floats and left.shape[-1] > _EXACT_DEPTH:
        return None

    coding = Coding(
        "float32" if is_exact_in_floats else weights.dtype,
        codes.per_byte,
        layout.role(codes.packed_axis) if codes.per_byte > 1 else COLUMNS,
        layout.role(0) if decoding.groups else None,
        has_divisors=decoding.divisors is not None,
    )
    depth, columns = layout.inner[DEPTH].size, layout.inner[COLUMNS].size
    problem = NarrowProblem(left.shape[-2], depth, columns, codes.stored.dtype, coding)
    if not device.multiplies_narrow(problem):
        return None
    a = _bytes(rewriter, left) if weights.dtype == "int32" else rewriter.tensor(left)
    operands = _operands(rewriter, decoding, weights, layout)
    if a is None or operands is None:
        return None

    if is_exact_in_floats:
        a = cast(a, "float32")

    def own_axes(last: int) -> list[Axis]:
        batch = [axis for axis in axes if axis.part_of < DEPTH]
        return [*batch, _ROWS, *(axis for axis in axes if axis.part_of == last)]

    a = reshape(a, [axis.size or problem.rows for axis in own_axes(DEPTH)])
    a = layout.arranged(a, own_axes(DEPTH), (_ROWS, layout.inner[DEPTH]))
    c = narrow_matmul(a, *operands, coding=coding, columns=columns)
    if parts := [i for i, axis in enumerate(layout.batch) if axis.part_of == DEPTH]:
        c = c.sum(parts)
    kept = [*(x for x in layout.batch if x.part_of != DEPTH), _ROWS, layout.inner[COLUMNS]]
    c = transpose(c, list(map(kept.index, own_axes(COLUMNS))))
    return [cast(reshape(c, result.shape), result.dtype)]


def _bytes(rewriter: Rewriter, value: Value) -> Tensor | None:
    """`value` as the int8 that it was cast from."""
    matcher = Matcher(rewriter)
    widened, moves = matcher.moves(value)
    if (narrow := matcher.uncast(widened, ("int8",))) is None:
        return None
    x = rewriter.tensor(narrow)
    for move in moves:
        (x,) = rewriter.apply(move, [x])
    return x


def _operands(
    rewriter: Rewriter, decoding: Decoding, weights: Value, layout: _Layout
) -> list[Tensor] | None:
    """Those of `narrow_matmul` that follow `a`."""
    (codes, groups, divisors), (rows, columns) = decoding, layout.sides
    sizes = [axis.size for axis in layout.stored]
    shape = list(sizes)
    if codes.per_byte > 1:
        shape[layout.stored.index(layout.sides[codes.packed_axis][-1])] = -1
    operands = [layout.as_weights(reshape(rewriter.tensor(codes.stored), shape), layout.stored)]
    if groups:
        scales, zeros, positions = map(rewriter.tensor, groups)
        scales = scales if scales.dtype == "float32" else cast(scales, weights.dtype)
        for table in scales, zeros:
            table = reshape(table, [-1, *sizes[len(rows) :]])
            operands.append(layout.as_weights(table, [rows[-1], *columns]))
        operands.append(layout.arranged(reshape(positions, sizes[: len(rows)]), rows, rows[-1:]))
    if divisors is not None:
        spread = View.fresh(divisors.shape, "uint8").broadcast_to(weights.shape)
        if (split := spread.reshape(tuple(sizes))) is None:
            return None
        full = reshape(broadcast_to(rewriter.tensor(divisors), weights.shape), sizes)
        distinct = slice_ranges(full, [range(n if s else 1) for n, s in zip(sizes, split.strides)])
        operands.append(layout.as_weights(distinct, layout.stored))
        if math.prod(operands[-1].shape[-2:]) > max(operands[-1].shape[-2:]):
            return None
    return operands
