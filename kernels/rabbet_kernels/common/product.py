"""The description of a product that every device's kernels take."""

from __future__ import annotations

import math
from typing import NamedTuple

from rabbet_kernels.ir.dtypes import Shape, compute_dtype
from rabbet_kernels.ir.memory import View, merge_axes


class ProductAxis(NamedTuple):
    """An operand that lacks the axis has a stride of 0."""

    size: int
    a_stride: int
    b_stride: int
    c_stride: int


_NO_AXIS = ProductAxis(size=1, a_stride=0, b_stride=0, c_stride=0)


class Rectangle(NamedTuple):
    """The same pixels of each image, which are counted line by line, and how their windows lie."""

    first: int
    lines: int
    length: int
    line_pixels: int
    image_pixels: int
    image_stride: int
    line_stride: int
    pixel_stride: int


class Piece(NamedTuple):
    """What a convolution reads for some of its pixels."""

    place: Rectangle
    windows: View


class Product(NamedTuple):
    """c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].

    Batch, row and depth may each stand for several axes. In a convolution the batch is the groups,
    a row is a pixel, and a depth is a tap and a channel. Each view's dtype is its storage type.
    """

    a: View  # (*batch, *rows, *depths)
    b: View  # (*batch, *depths, columns)
    c: View  # (*batch, *rows, columns)
    batch_rank: int
    # Whether steps of their own may pack b, since those would run less often.
    pack_b_ahead: bool = False
    # If its rows or its depths lie in pieces, only the shape and strides of `a` count.
    row_pieces: tuple[Piece, ...] = ()
    depth_pieces: tuple[Piece, ...] = ()

    @staticmethod
    def of_matrices(a: View, b: View, c: View) -> Product:
        return Product(a, b, c, batch_rank=len(c.shape) - 2)

    @property
    def reads_of_a(self) -> tuple[View, ...]:
        return tuple([piece.windows for piece in self.row_pieces + self.depth_pieces]) or (self.a,)

    @property
    def accumulator(self) -> str:
        """The dtype of the sums, and of any partial sums."""
        return compute_dtype(self.c.dtype)

    @property
    def is_of_matrices(self) -> bool:
        """Whether row and depth are one axis each."""
        return len(self.b.shape) == len(self.c.shape) == self.batch_rank + 2

    @property
    def batch_size(self) -> int:
        return math.prod(self.c.shape[: self.batch_rank])

    @property
    def rows(self) -> int:
        return math.prod(self.c.shape[self.batch_rank : -1])

    @property
    def depth(self) -> int:
        return math.prod(self.b.shape[self.batch_rank : -1])

    @property
    def columns(self) -> int:
        return self.c.shape[-1]

    def batch_axes(self) -> list[ProductAxis]:
        a, b, c = self.a, self.b, self.c
        return merged_axes(c.shape[: self.batch_rank], a.strides, b.strides, c.strides)

    def row_axes(self) -> list[ProductAxis]:
        first = self.batch_rank
        sizes = self.c.shape[first:-1]
        return merged_axes(sizes, self.a.strides[first:], (0,) * len(sizes), self.c.strides[first:])

    def depth_axes(self) -> list[ProductAxis]:
        sizes = self.b.shape[self.batch_rank : -1]
        a_strides, b_strides = self.a.strides[-len(sizes) :], self.b.strides[self.batch_rank :]
        return merged_axes(sizes, a_strides, b_strides, (0,) * len(sizes))

    def transposed(self) -> Product:
        """The same product of matrices, as c' = b' @ a'."""
        axes = (*range(self.batch_rank), -1, -2)
        return Product.of_matrices(*(view.transpose(axes) for view in (self.b, self.a, self.c)))

    def partial_sums(self, count: int) -> View:
        """Room for that many results, each over a part of the depth."""
        return View.fresh((count, *self.c.shape), self.accumulator)

    def into_partial(self, partials: View, part: int) -> Product:
        c = partials.restride(self.c.shape, partials.strides[1:], part * self.c.size)
        return self._replace(c=c)


def merged_axes(sizes: Shape, a: Shape, b: Shape, c: Shape) -> list[ProductAxis]:
    """As few axes as will do, and at least one."""
    axes: list[Shape] = [*zip(sizes, a, b, c)]
    if len(axes) > 1:
        axes = merge_axes(axes)
    return [*map(ProductAxis._make, axes)] or [_NO_AXIS]
