"""Launches of few_narrow_rows.c and few_int8_rows.c: a few rows times narrow weights."""

from rabbet_kernels.cpu.decoding import (
    FLOAT_FORMATS,
    MAX_LENGTH,
    Direction,
    Format,
    decodable,
    laid_out,
    line_axis,
)
from rabbet_kernels.cpu.few_rows import MAX_ROWS, launches, library_of
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.narrow import COLUMNS, DEPTH, NarrowProblem, NarrowProduct
from rabbet_kernels.ir.plan import Step

_MIN_SIDE = 32
_MIN_FLOATS = 1 << 14  # Fewer stay in cache, where the microkernel does as well.
_MIN_HALVES_FOR_A_TILE = 1 << 18  # With rows for a tile, it does better on more, as in an RNN.
_DECODED_LENGTH = 1024  # A step's lines then stay in the L1 cache, as floats.

FLOATS = library_of("few_narrow_rows.c", ("sum_of_narrow_rows", "narrow_dot_products"), "float32")
INT8 = library_of(
    "few_int8_rows.c", ("sum_of_int8_rows", "int8_dot_products"), "int32", uses_dots=True
)


def suits(problem: NarrowProblem) -> bool:
    rows, depth, columns, codes_dtype, _ = problem
    fewest = _MIN_HALVES_FOR_A_TILE if codes_dtype in HALVES and rows >= 4 else _MIN_FLOATS
    is_small = codes_dtype in FLOAT_FORMATS and depth * columns < fewest
    return rows <= MAX_ROWS and min(depth, columns) >= _MIN_SIDE and not is_small


def few_narrow_rows(target: Target, product: NarrowProduct) -> list[Step]:
    coding, along, copies = product.coding, line_axis(product.codes), list[Step]()
    a_dtype = "int8" if coding.dtype == "int32" else "float32"
    a = laid_out(product.a, COLUMNS if along == DEPTH else None, copies, a_dtype)
    product, weights = decodable(product._replace(a=a), copies)
    reads, c, decoding = product.reads, product.c, weights.decoding
    if a_dtype == "int8":
        return copies + launches(target, INT8, reads, c, weights, MAX_LENGTH)

    if product.codes.dtype in FLOAT_FORMATS:
        is_rounded = {product.codes.dtype, coding.dtype} == set(HALVES)  # From one to the other.
    else:
        is_rounded = coding.dtype != "float32" and bool(decoding.groups or decoding.divisors)
    # The loops apply a scale to a part of a sum, and a divisor to a whole line or a whole sum.
    fits_loops = not (
        decoding.format == Format.SHARED
        or coding.grouped_axis == COLUMNS
        or (along == DEPTH and decoding.divisors == Direction.ALONG)
    )
    length = product.depth if along == DEPTH else product.columns
    has_words = decoding.format == Format.NIBBLES and length % 8 == 0 and product.rows == 1
    by_words = has_words and fits_loops and not (is_rounded and decoding.divisors)
    is_decoded = is_rounded or not fits_loops
    longest = _DECODED_LENGTH if is_decoded and not by_words else MAX_LENGTH
    return copies + launches(target, FLOATS, reads, c, weights, longest, is_decoded, by_words)
