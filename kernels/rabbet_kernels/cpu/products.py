"""What the kernels that take a `Product` share. Its side in C is products.h and microkernel.h."""

import math
from collections.abc import Sequence

from rabbet_kernels.common.expansion import combine_partials
from rabbet_kernels.common.product import Product, ProductAxis
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Step

TILE_ROWS = 6  # Of the microkernel.


class ProductIndex(Struct):
    """The batch, the row or the depth: one number that walks several axes."""

    size: int
    axes: Sequence[ProductAxis]


def index_over(axes: Sequence[ProductAxis]) -> ProductIndex:
    return ProductIndex(size=math.prod([axis.size for axis in axes]), axes=axes)


def in_parts(product: Product, parts: int) -> tuple[Product, View, list[Step]]:
    """For a depth split into `parts`: the first part's product, all that the kernel writes, and
    the steps that finish c."""
    if parts == 1:
        return product, product.c, []
    partials = product.partial_sums(parts)
    return product.into_partial(partials, 0), partials, [combine_partials(partials, product.c)]
