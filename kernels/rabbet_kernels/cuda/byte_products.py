"""Many rows of int8 times int8 weights, on tensor cores and still exact.

float16 holds every byte, and float32 every sum of a short stretch of their products. The stretches
are then added as integers. cuBLAS's own int8 would ask for one layout and for aligned sizes.
"""

from rabbet_kernels.common.expansion import ceil_div, contiguous
from rabbet_kernels.common.product import Product
from rabbet_kernels.cuda.card import Card
from rabbet_kernels.cuda.products import over_stretches
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.narrow import NarrowProblem, NarrowProduct
from rabbet_kernels.ir.plan import Instruction, Loop, Result, Step, Trial

FAST_PATH = "byte_products"
EXACT_DEPTH = (1 << 24) // (128 * 128)


def suits(card: Card, problem: NarrowProblem) -> bool:
    return card.allows(FAST_PATH) and problem.coding.dtype == "int32"


def _as_halves(x: View, steps: list[Step]) -> View:
    """A copy in the same order, and of each matrix only once."""
    rank = len(x.shape)
    order = (*range(rank - 2), *sorted((rank - 2, rank - 1), key=lambda i: -abs(x.strides[i])))
    distinct = [n if stride else 1 for n, stride in zip(x.shape[:-2], x.strides)]
    own = x.restride((*distinct, *x.shape[-2:]), x.strides).transpose(order)
    return contiguous([own], steps, "float16")[0].transpose(order).broadcast_to(x.shape)


def multiply(product: NarrowProduct) -> list[Step]:
    steps: list[Step] = []
    a, b, c = _as_halves(product.a, steps), _as_halves(product.codes, steps), product.c
    partials = View.fresh((ceil_div(product.depth, EXACT_DEPTH), *c.shape), "float32")
    first = partials.restride(c.shape, partials.strides[1:])
    steps += over_stretches(Product.of_matrices(a, b, first), EXACT_DEPTH, partials)
    steps[-1].trial = Trial(FAST_PATH)
    as_integer, totals = Instruction("cast", c.dtype, (0,)), c.broadcast_to(partials.shape)
    return [
        *steps,
        Loop((partials,), (totals,), partials.shape, (as_integer,), (Result(1, "add"),)),
    ]
