"""Which kernel serves a product with narrow weights."""

from rabbet_kernels.cpu import few_narrow_rows, narrow_contraction
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.narrow import NarrowProblem, NarrowProduct
from rabbet_kernels.ir.plan import Call, Step

DTYPES = ("float32", "int8", *HALVES)


def suits(target: Target, problem: NarrowProblem) -> bool:
    return few_narrow_rows.suits(problem) or narrow_contraction.suits(target, problem)


def narrow_matmul(target: Target, call: Call) -> list[Step]:
    product = NarrowProduct.of_call(call)
    if few_narrow_rows.suits(product.problem):
        return few_narrow_rows.few_narrow_rows(target, product)
    return narrow_contraction.contract_weights(target, product)
