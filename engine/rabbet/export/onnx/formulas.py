"""Finds how a number follows from sizes that the exported model can read as it runs."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from rabbet.export.onnx.overlay import Varying

_MAX_FACTORS, _MAX_PRODUCTS = 4, 20_000


class Formula(NamedTuple):
    """`(scale * product(factors) + sum(terms) + shift) / divisor`"""

    factors: tuple[Varying, ...]
    terms: tuple[Varying, ...]
    scale: int
    shift: int
    divisor: int


def _line(xs: Sequence[int], ys: Sequence[int]) -> tuple[int, int, int] | None:
    """The scale, shift and divisor that take every x to its y."""
    low, high = (xs.index(extreme(xs)) for extreme in (min, max))
    rise, run = ys[high] - ys[low], xs[high] - xs[low]
    if not run or any((y - ys[low]) * run != (x - xs[low]) * rise for x, y in zip(xs, ys)):
        return None
    scale, divisor = Fraction(rise, run).as_integer_ratio()
    return scale, ys[low] * divisor - scale * xs[low], divisor


def _fitting(size: Varying, known: Sequence[Varying]) -> Iterator[Formula]:
    products = itertools.chain.from_iterable(
        itertools.combinations_with_replacement(known, n) for n in range(1, _MAX_FACTORS + 1)
    )
    for factors in itertools.islice(products, _MAX_PRODUCTS):
        if line := _line(
            [math.prod(row) for row in zip(*(x.values for x in factors))], size.values
        ):
            yield Formula(factors, (), *line)
    for factor, term in itertools.permutations(known, 2):
        line = _line(factor.values, list(map(operator.sub, size.values, term.values)))
        if line and line[2] == 1:
            yield Formula((factor,), (term,), *line)


def find_formula(size: Varying, known: Sequence[Varying]) -> Formula | None:
    """One without a division is best: traces at round sizes do not show how that would round."""
    divided = None
    for formula in _fitting(size, known):
        if formula.divisor == 1:
            return formula
        divided = divided or formula
    return divided
