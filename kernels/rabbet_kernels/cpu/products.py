"""What the kernels that take a `Product` share. Its side in C is products.h and microkernel.h."""

import math
from collections.abc import Mapping, Sequence

from rabbet_kernels.common.expansion import ceil_div
from rabbet_kernels.common.product import Piece, Product, ProductAxis, Rectangle
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu.launch import TASK_ELEMENTS, Partition, divide_evenly, divide_work
from rabbet_kernels.cpu.library import Library
from rabbet_kernels.cpu.target import LINE_FLOATS, Target
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Step

PRODUCT_DTYPES = "float32", "float64", "int32"
TILE_ROWS = 6  # Of the microkernel.
ROW_VECTORS = 8  # A tile of one row needs so many, or its sums would wait for each other.


class ProductIndex(Struct):
    """The batch, the row or the depth: one number that walks several axes."""

    size: int
    axes: Sequence[ProductAxis]
    pieces: Sequence[Rectangle]  # Of a. Each is an operand, and the last takes the place of a.


def index_over(axes: Sequence[ProductAxis], pieces: Sequence[Piece] = ()) -> ProductIndex:
    size = math.prod([axis.size for axis in axes])
    return ProductIndex(size=size, axes=axes, pieces=[piece.place for piece in pieces])


class AddPartsArgs(Struct):
    row: ProductIndex  # With the batch.
    columns: int
    parts: int
    row_blocks: Partition
    column_blocks: Partition


def product_library(file: str, kernels: Mapping[str, type[Struct]], **constants: int) -> Library:
    """For kernels that may split their depth. One run of the compiler also makes `add_parts`."""
    kernels = {**kernels, "add_parts": AddPartsArgs}
    return Library((file, "parts.c"), kernels, constants, PRODUCT_DTYPES)


def result_columns(product: Product) -> int:
    """As `Launch` has them, for a kernel that numbers the rows on through the batch."""
    return product.columns if product.c.is_contiguous else 0


def in_parts(
    target: Target, library: Library, product: Product, parts: int
) -> tuple[Product, View, list[Step]]:
    """For a depth split into `parts`: the first part's product, all that the kernel writes, and
    the steps that finish c."""
    if parts == 1:
        return product, product.c, []
    c, partials = product.c, product.partial_sums(parts)
    rows = [ProductAxis(size, 0, 0, stride) for size, stride in zip(c.shape[:-1], c.strides)]
    across = ceil_div(parts * product.columns, TASK_ELEMENTS)
    column_blocks = divide_evenly(product.columns, across, LINE_FLOATS)
    args = AddPartsArgs(
        row=index_over(rows),
        columns=product.columns,
        parts=parts,
        row_blocks=divide_work(c.size // product.columns, parts * column_blocks.size),
        column_blocks=column_blocks,
    )
    tasks, columns = args.row_blocks.pieces * column_blocks.pieces, result_columns(product)
    launch = library.launch(
        target, "add_parts", c.dtype, (partials,), (c,), args, tasks, result_columns=columns
    )
    return product.into_partial(partials, 0), partials, [launch]
