"""Products make nothing larger than their job needs, forward or backward."""

import math

import numpy as np
import pytest

import rabbet
from helpers import assert_close, check_gradients, normal
from rabbet.transforms.batching import vectorized_map


def largest_value(function, *arrays):
    gradient = rabbet.grad(lambda *xs: (function(*xs) ** 2).sum(), range(len(arrays)))
    graph = rabbet.jit(gradient).graph(*arrays)
    return max(math.prod(value.shape) for node in graph.nodes for value in node.outputs)


BROADCASTS = [
    ((9, 9), (5, 9, 2)),
    ((1, 9, 9), (5, 9, 2)),
    ((5, 2, 9), (1, 9, 9)),
    ((3, 9, 9), (5, 3, 9, 2)),
    ((3, 1, 9, 9), (3, 5, 9, 2)),
    ((5, 3, 2, 9), (3, 9, 9)),
    ((3, 1, 2, 9), (1, 5, 9, 2)),
]


@pytest.mark.parametrize(
    "product", [rabbet.matmul, lambda a, b: rabbet.einsum("...ij,...jk", a, b)]
)
@pytest.mark.parametrize("shapes", BROADCASTS)
def test_a_shared_matrix_gets_one_gradient(product, shapes):
    a, b = (normal(*shape) for shape in shapes)
    assert_close(product(a, b), a @ b)
    assert largest_value(product, a, b) == max(a.size, b.size, (a @ b).size)


@pytest.mark.parametrize(
    "shapes", [((2, 1, 2, 3), (3, 3, 2)), ((3,), (2, 3, 2)), ((2, 1), (3, 1, 2))]
)
def test_gradients_of_broadcast_products(shapes, executor):
    check_gradients(rabbet.matmul, [normal(*shape) for shape in shapes], executor, False)


@pytest.mark.parametrize(
    "shapes", [((2, 3), (0, 3, 2)), ((2, 0), (4, 0, 2)), ((1, 1, 2, 3), (4, 3, 0))]
)
def test_broadcast_products_of_nothing(shapes):
    a, b = (normal(*shape) for shape in shapes)
    assert_close(rabbet.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bnd,bmd,bme->bne", [(2, 50, 3)] * 3),
        ("bnd,bmd,bme->bne", [(2, 3, 50)] * 3),
        ("...i,...j,ij->...", [(50, 7), (50, 7), (7, 7)]),
        ("i,j,i,j->", [(50,)] * 4),
        ("ij,jk,kl,lm,mn,n->i", [(50, 2), (2, 50), (50, 2), (2, 50), (50, 2), (2,)]),
        ("bij,bjk,bk->bi", [(1, 9, 9), (1, 9, 9), (50, 9)]),
        ("ii,ij,jk->k", [(4, 4), (4, 1), (5, 3)]),
        ("i,j,k->kji", [(2,), (3,), (4,)]),
    ],
)
def test_einsum_takes_an_order_with_small_intermediates(subscripts, shapes):
    def product(*operands):
        return rabbet.einsum(subscripts, *operands)

    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    expected = np.einsum(subscripts, *(x.astype("float64") for x in arrays), optimize=True)
    assert_close([product(*arrays), rabbet.jit(product)(*arrays)], [expected] * 2, 1e-4)
    assert largest_value(product, *arrays) <= max(x.size for x in (*arrays, expected))


def test_einsum_finds_an_order_whose_intermediate_outgrows_every_operand():
    shapes = [(200, 6)] * 5
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    largest = largest_value(lambda *xs: rabbet.einsum("nd,md,me,mf,nf->ne", *xs), *arrays)
    assert largest <= 200 * 6 * 6


def test_a_mapped_product_shares_its_matrix():
    def mapped(matrix, xs):
        return vectorized_map(lambda items: [matrix @ items[0]], [xs], len(xs))[0]

    assert largest_value(mapped, normal(9, 9), normal(5, 9, 2)) == 5 * 9 * 2
