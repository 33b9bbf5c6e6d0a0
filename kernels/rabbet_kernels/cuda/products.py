"""Matrix products: which views cuBLAS can take as they are, and a kernel for integers."""

import math

from rabbet_kernels.common.device import Kernels
from rabbet_kernels.common.expansion import ceil_div, combine_partials, contiguous
from rabbet_kernels.common.product import Product
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cuda.array import Gpu
from rabbet_kernels.cuda.blas import MAX_SIZE, Gemm, Matrices, blas_dtypes
from rabbet_kernels.cuda.card import Card
from rabbet_kernels.cuda.launch import Library
from rabbet_kernels.ir.dtypes import INTEGERS, LONG_SUM
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call, Loop, Step

_MAX_BATCH = 65_535  # The limit of a grid's last axis, past which cuBLAS has failed on sm_7x.
_MAX_DEPTH = 16 * LONG_SUM  # cuBLAS does not say in which order it adds.
# A few small matrices leave most of a card idle, since a block takes one tile of one of them.
_TILE = 128
_ENOUGH_TILES = 128
_DEPTH_STEP = 32  # Keeps each stretch aligned.


def _stretch(product: Product, start: int, size: int) -> Product:
    """The product over part of its depth."""
    rank = product.batch_rank
    return product._replace(
        a=product.a.narrow(rank + 1, start, size), b=product.b.narrow(rank, start, size)
    )


def _side_by_side(first: Product, count: int) -> Product:
    """One pair of matrices, with the stretches and partial sums that follow it as its batch."""
    a, b, c = first.a, first.b, first.c
    strides = first.depth * a.strides[-1], first.depth * b.strides[-2], c.size
    return Product.of_matrices(
        *(
            view.restride((count, *view.shape[-2:]), (stride, *view.strides[-2:]))
            for view, stride in zip((a, b, c), strides)
        )
    )


def _stretch_size(product: Product) -> int:
    """Short enough that the parts fill a card. An even split saves a call for the rest."""
    if product.batch_size > 1:
        return _MAX_DEPTH
    tiles = ceil_div(product.rows, _TILE) * ceil_div(product.columns, _TILE)
    wanted = min(max(product.depth * tiles // _ENOUGH_TILES, LONG_SUM), _MAX_DEPTH)
    sizes = range(wanted - wanted % _DEPTH_STEP, wanted // 2, -_DEPTH_STEP)
    return next((size for size in sizes if product.depth % size == 0), sizes[0])


def over_stretches(product: Product, size: int, partials: View) -> list[Step]:
    """The product over each stretch of the depth, into the first of `partials`."""
    depth, steps = product.depth, list[Step]()
    # cuBLAS has one batch axis. Where that is free, the whole stretches go in one call.
    together = max(depth // size, 1) if product.batch_size == 1 else 1
    for i in (0, *range(together, ceil_div(depth, size))):
        part = _stretch(product, i * size, min(size, depth - i * size)).into_partial(partials, i)
        steps += gemm(_side_by_side(part, together) if i == 0 and together > 1 else part)
    return steps


def _in_parts(product: Product, accumulate: bool) -> list[Step]:
    """A long product, as the sum of products over stretches of its depth."""
    c, size = product.c, _stretch_size(product)
    parts = ceil_div(product.depth, size)
    partials = product.partial_sums(parts + accumulate)
    steps: list[Step] = (
        [Loop.copy(c, product.into_partial(partials, parts).c)] if accumulate else []
    )
    steps += over_stretches(product, size, partials)
    # A reduction needs a dense target, and the groups of a convolution lie between each other.
    total = View.fresh(c.shape, partials.dtype)
    return [*steps, combine_partials(partials, total), Loop.copy(total, c)]


def _part_of_batch(view: View, start: int) -> View:
    count = math.prod(view.shape[:-2])
    if count <= _MAX_BATCH:
        return view
    stack = view.reshape((count, *view.shape[-2:]))
    assert stack is not None
    return stack.narrow(0, start, min(_MAX_BATCH, count - start))


def gemm(product: Product, accumulate: bool = False) -> list[Step]:
    """The columns of c are contiguous. a and b are copied if cuBLAS cannot address them."""
    a, b, c = product.a, product.b, product.c
    if max(product.rows, product.depth, product.columns) > MAX_SIZE:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} pass cuBLAS's {MAX_SIZE} a side.")
    if product.depth > _MAX_DEPTH and product.accumulator != "float64":
        return _in_parts(product, accumulate)
    steps: list[Step] = []
    a, b = (view if Matrices.of(view) else contiguous([view], steps)[0] for view in (a, b))
    matrices = tuple(found for view in (a, b, c) if (found := Matrices.of(view)))
    assert len(matrices) == 3 and not matrices[2].is_transposed
    for start in range(0, product.batch_size, _MAX_BATCH):
        *reads, target = (_part_of_batch(view, start) for view in (a, b, c))
        steps.append(Gemm(tuple(reads), (target,), matrices, accumulate))
    return steps


class IntegerMatmulArgs(Struct):
    batch: int
    rows: int
    depth: int
    columns: int


_LIBRARY = Library("products.cu", (IntegerMatmulArgs,))


def matmul(call: Call) -> list[Step]:
    (a, b), (c,) = call.reads, call.writes
    product = Product.of_matrices(a, b, c)
    if product.accumulator not in INTEGERS:
        return gemm(product)
    steps: list[Step] = []
    reads = contiguous(call.reads, steps)
    args = IntegerMatmulArgs(
        batch=product.batch_size, rows=product.rows, depth=product.depth, columns=product.columns
    )
    return [*steps, _LIBRARY.launch("integer_matmul", reads, [c], args, c.size)]


def kernels(gpu: Gpu, card: Card) -> Kernels:
    return {"matmul": ({*blas_dtypes(card), *INTEGERS}, matmul)}
