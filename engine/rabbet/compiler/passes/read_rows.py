"""Computes only the rows that are read, where a row is a token, a pixel or a sample.

A classifier reads one token of its last layer, and a 1 x 1 convolution of stride 2 reads a quarter
of the pixels. A first sweep goes backward, and finds the values of which all readers want the same
rows. A second computes just those.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rabbet.compiler.rewriting import Rewriter, rewrite
from rabbet.core import symbols
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Elementwise, Reduction
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor
from rabbet.nn.convolution import conv_primitive
from rabbet.ops.movement import Ranges, reshape_primitive, slice_primitive
from rabbet.ops.products import matmul, matmul_primitive
from rabbet.ops.shapes import broadcast_to, reshape, slice_ranges
from rabbet_kernels.ir.dtypes import Shape
from rabbet_kernels.ir.window import Span

_SPARSITY = 2  # The least ratio of all rows to those that are read.
_PRODUCTS = matmul_primitive, conv_primitive


class _Rows(NamedTuple):
    """Those at `ranges` of a value's leading axes, once these are reshaped to `shape`."""

    shape: Shape
    ranges: Ranges

    @property
    def kept(self) -> Shape:
        return tuple(map(symbols.length, self.ranges))

    def rank_in(self, value: Value) -> int:
        """How many axes of `value` count the rows. It is 0 if it has no such axes."""
        ranks = range(1, len(value.shape) + 1)
        return next((n for n in ranks if math.prod(value.shape[:n]) == math.prod(self.shape)), 0)

    def of(self, x: Tensor, rank: int) -> Tensor:
        rest = x.shape[rank:]
        return slice_ranges(reshape(x, self.shape + rest), [*self.ranges, *map(symbols.span, rest)])


def _rows_at(shape: Shape, ranges: Sequence[range]) -> _Rows | None:
    """None unless they are few and in order."""
    cut = [axis for axis, kept in enumerate(ranges) if kept != symbols.span(shape[axis])]
    if not cut or not all(kept and kept.step > 0 for kept in ranges):
        return None
    rows = _Rows(shape[: cut[-1] + 1], tuple(ranges[: cut[-1] + 1]))
    return rows if _SPARSITY * math.prod(rows.kept) <= math.prod(rows.shape) else None


def _pixels(conv: Node, rows: _Rows | None) -> Ranges:
    """The positions of `rows`, or of all, on each axis of a convolution's output but the last."""
    ranges = rows.ranges if rows else ()
    return *ranges, *map(symbols.span, conv.outputs[0].shape[len(ranges) : -1])


def _reach(span: Span, outputs: range) -> range:
    """The positions, padding included, from the first that `outputs` read to just past the last."""
    end = span.position(outputs[-1], span.size - 1) + 1
    return symbols.span(span.position(outputs[0], 0), end, span.stride * outputs.step)


def _can_make(node: Node, rows: _Rows) -> bool:
    primitive, y = node.primitive, node.outputs[0]
    if not (rank := rows.rank_in(y)) or 0 in y.shape:
        return False
    if primitive is conv_primitive:
        if rows.shape != y.shape[:-1][: len(rows.shape)]:
            return False
        reaches = zip(node.params["window"], _pixels(node, rows)[1:])
        return all(
            (reach := _reach(span, outputs)).start < span.input and reach.stop > 0
            for span, outputs in reaches
        )
    if isinstance(primitive, Reduction):
        return all(axis >= rank for axis in node.params["axes"])
    if primitive is matmul_primitive:
        return (rank, len(y.shape)) == (1, 2)
    if primitive is reshape_primitive:
        return rows.rank_in(node.inputs[0]) > 0
    return isinstance(primitive, Elementwise)


def _wanted(node: Node, rows: _Rows | None) -> list[_Rows | None]:
    """What `node` reads of each input to make `rows`. None stands for the whole."""
    wanted: list[_Rows | None] = [None] * len(node.inputs)
    if node.primitive is slice_primitive:
        wanted[0] = _rows_at(node.inputs[0].shape, node.params["ranges"])
    elif node.primitive is conv_primitive:
        window, (images, *pixels) = node.params["window"], _pixels(node, rows)
        if all((span.size, span.low, span.high) == (1, 0, 0) and span.output for span in window):
            wanted[0] = _rows_at(node.inputs[0].shape, [images, *map(_reach, window, pixels)])
    elif rows and isinstance(node.primitive, Elementwise):
        y, rank = node.outputs[0], rows.rank_in(node.outputs[0])
        for i, x in enumerate(node.inputs):
            if len(x.shape) == len(y.shape) and x.shape[:rank] == y.shape[:rank]:
                wanted[i] = rows
    elif rows:
        wanted[0] = rows
    return wanted


def _partly_read(graph: Graph) -> dict[Value, _Rows]:
    """The values that can be made for just the rows that are read."""
    read: dict[Value, _Rows | None] = dict.fromkeys(graph.outputs)
    found: dict[Value, _Rows] = {}
    for node in reversed(graph.nodes):
        rows = read.get(node.outputs[0]) if len(node.outputs) == 1 else None
        if rows and _can_make(node, rows):
            found[node.outputs[0]] = rows
        else:
            rows = None
        for x, wanted in zip(node.inputs, _wanted(node, rows)):
            read[x] = wanted if read.get(x, wanted) == wanted else None
    return found


def _convolve(rewriter: Rewriter, conv: Node, rows: _Rows) -> Tensor:
    """From the whole input, with longer strides."""
    (x, kernel), (images, *pixels) = rewriter.inputs(conv), _pixels(conv, rows)
    window, ranges = [], [images]
    for span, outputs in zip(conv.params["window"], pixels):
        reach = _reach(span, outputs)
        start = symbols.derive(max, reach.start, 0)
        stop = symbols.derive(min, reach.stop + reach.step - 1, span.input)
        low, high = start - reach.start, symbols.derive(max, reach.stop - stop, 0)
        count = symbols.length(outputs)
        window.append(Span(stop - start, count, span.size, reach.step, span.dilation, low, high))
        ranges.append(symbols.span(start, stop))
    x = slice_ranges(x, [*ranges, symbols.span(x.shape[-1])])
    return rewriter.apply(conv, [x, kernel], window=tuple(window))[0]


class _Maker:
    """Its rule keeps a node that is partly read. That is dead once its readers are replaced."""

    def __init__(self, partly_read: dict[Value, _Rows]) -> None:
        self._partly_read = partly_read
        self._made: dict[Value, Tensor] = {}

    def rule(self, rewriter: Rewriter, node: Node) -> Sequence[Tensor] | None:
        y = node.outputs[0]
        if rows := self._partly_read.get(y):
            self._made[y] = self._make(rewriter, node, rows)
        elif (x := self._made.get(node.inputs[0])) is not None:
            if node.primitive is slice_primitive:
                return [reshape(x, y.shape)]
            if node.primitive is conv_primitive:
                return [self._pointwise(rewriter, node, None)]
        return None

    def _pointwise(self, rewriter: Rewriter, conv: Node, rows: _Rows | None) -> Tensor:
        (x, kernel), shape = conv.inputs, tuple(map(symbols.length, _pixels(conv, rows)))
        window = tuple(Span(size, size, 1, 1, 1, 0, 0) for size in shape[1:])
        pixels = reshape(self._made[x], (*shape, x.shape[-1]))
        return rewriter.apply(conv, [pixels, rewriter.tensor(kernel)], window=window)[0]

    def _operand(self, rewriter: Rewriter, x: Value, rows: _Rows, lead: Shape, rank: int) -> Tensor:
        """`x` stands for an array of that `rank`, whose axes `lead` count the rows."""
        shape = (1,) * (rank - len(x.shape)) + x.shape
        rest = shape[len(lead) :]
        if x in self._made:
            return reshape(self._made[x], rows.kept + rest)
        return rows.of(broadcast_to(rewriter.tensor(x), lead + rest), len(lead))

    def _make(self, rewriter: Rewriter, node: Node, rows: _Rows) -> Tensor:
        primitive, x, (y,) = node.primitive, node.inputs[0], node.outputs
        if primitive is conv_primitive:
            return (self._pointwise if x in self._made else _convolve)(rewriter, node, rows)
        rank = rows.rank_in(y)
        if isinstance(primitive, Elementwise):
            inputs = [
                self._operand(rewriter, x, rows, y.shape[:rank], len(y.shape))
                if len(x.shape) > len(y.shape) - rank
                else rewriter.tensor(x)
                for x in node.inputs
            ]
            return rewriter.apply(node, inputs)[0]
        first = self._operand(rewriter, x, rows, x.shape[: rows.rank_in(x)], len(x.shape))
        if primitive is matmul_primitive:
            return matmul(first, rewriter.tensor(node.inputs[1]))
        if primitive is reshape_primitive:
            return reshape(first, rows.kept + y.shape[rank:])
        axes = tuple(axis - rank + len(rows.shape) for axis in node.params["axes"])
        return rewriter.apply(node, [first], axes=axes)[0]


def compute_read_rows(graph: Graph) -> Graph:
    if graph.primitives.isdisjoint([slice_primitive, conv_primitive]):
        return graph
    partly_read = _partly_read(graph)
    makers = {n.primitive for n in graph.nodes if n.outputs and n.outputs[0] in partly_read}
    if makers.isdisjoint(_PRODUCTS):
        return graph
    rule = _Maker(partly_read).rule
    return rewrite(graph, dict.fromkeys([*makers, slice_primitive, conv_primitive], rule))
