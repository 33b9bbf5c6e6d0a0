"""How a kernel is told where weights lie and how they are coded. c/decoding.h reads that.

A *line* is a contiguous row or column of the stored weights.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from rabbet_kernels.common.expansion import without_broadcast
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.ir.dtypes import ITEMSIZE
from rabbet_kernels.ir.memory import View, merge_axes
from rabbet_kernels.ir.narrow import COLUMNS, DEPTH, NarrowProduct
from rabbet_kernels.ir.plan import Loop, Step

MAX_LENGTH = 4096  # Of the part of a line that is decoded at once.


class Format(enum.IntEnum):
    """Of the weights along a line. Those AS a half are float32, and are rounded as they are read.
    A SHARED byte has a code for each of several lines."""

    PLAIN, AS_BFLOAT16, AS_FLOAT16, BFLOAT16, FLOAT16, BYTES, NIBBLES, CRUMBS, SHARED = range(9)


class Direction(enum.IntEnum):
    """In which groups or divisors differ, as seen from a line."""

    ABSENT, ALONG, ACROSS = range(3)


FLOAT_FORMATS = {"float32": Format.PLAIN, "bfloat16": Format.BFLOAT16, "float16": Format.FLOAT16}
_ROUNDED_FORMATS = {"bfloat16": Format.AS_BFLOAT16, "float16": Format.AS_FLOAT16}
_PACKED_FORMATS = {1: Format.BYTES, 2: Format.NIBBLES, 4: Format.CRUMBS}
FORMAT_CONSTANTS = {x.name: x.value for x in Format}
CONSTANTS = {"MAX_LENGTH": MAX_LENGTH, **FORMAT_CONSTANTS} | {x.name: x.value for x in Direction}


class Decoding(NamedTuple):
    bits: int
    format: int = Format.PLAIN
    is_signed: int = False
    rounding: int = Format.PLAIN
    groups: int = Direction.ABSENT
    divisors: int = Direction.ABSENT
    scale_format: int = Format.PLAIN
    # In bytes, to the next group and to the next position in a group.
    scales_down: int = 0
    scales_across: int = 0
    zeros_down: int = 0
    zeros_across: int = 0


class StoredWeights(Struct):
    """Of a launch that reads a, the weights, and then whatever decodes those."""

    reads: int
    batch_sizes: Sequence[int]
    batch_bytes: Sequence[int]  # Each read's stride, for each axis in turn.
    lines_are_columns: int
    line_bytes: int  # From one line to the next.
    decoding: Decoding


def stored_weights(reads: Sequence[View], along: int, decoding: Decoding) -> StoredWeights:
    """For lines that run along that axis of the weights."""
    strides = [[stride * ITEMSIZE[view.dtype] for stride in view.strides] for view in reads]
    batch = merge_axes(zip(reads[0].shape[:-2], *strides))
    return StoredWeights(
        reads=len(reads),
        batch_sizes=[axis[0] for axis in batch],
        batch_bytes=[stride for axis in batch for stride in axis[1:]],
        lines_are_columns=along == DEPTH,
        line_bytes=strides[1][COLUMNS if along == DEPTH else DEPTH],
        decoding=decoding,
    )


def line_axis(codes: View) -> int:
    return DEPTH if codes.strides[COLUMNS] != 1 == codes.strides[DEPTH] else COLUMNS


def laid_out(view: View, axis: int | None, steps: list[Step], dtype: str | None = None) -> View:
    """`view`, contiguous along `axis` and in `dtype`. Any copying is added to `steps`."""
    is_strided = axis is not None and view.strides[axis] != 1
    if dtype in (None, view.dtype) and not is_strided:
        return view
    if axis == DEPTH:
        swapped = (*range(len(view.shape) - 2), -1, -2)
        return laid_out(view.transpose(swapped), COLUMNS, steps, dtype).transpose(swapped)
    distinct = view if is_strided else without_broadcast(view)
    copy = View.fresh(distinct.shape, dtype or view.dtype)
    steps.append(Loop.copy(distinct, copy))
    return copy.broadcast_to(view.shape)


def decodable(product: NarrowProduct, steps: list[Step]) -> tuple[NarrowProduct, StoredWeights]:
    """The product with its weights as c/decoding.h takes them. That is how Keras stores them, so
    `steps` seldom gets more than the widening of divisors."""
    along = line_axis(product.codes)
    product = product._replace(codes=laid_out(product.codes, along, steps))
    if product.scales and product.zeros and product.groups:
        of_vectors = None if product.coding.grouped_axis == along else along
        product = product._replace(
            scales=laid_out(product.scales, of_vectors, steps),
            zeros=laid_out(product.zeros, of_vectors, steps),
            groups=laid_out(product.groups, -1, steps),
        )
    if product.divisors:
        axis = _divided_axis(product)
        sizes = (product.depth, 1) if axis == DEPTH else (1, product.columns)
        divisors = product.divisors.broadcast_to((*product.c.shape[:-2], *sizes))
        product = product._replace(divisors=laid_out(divisors, axis, steps, "float32"))
    return product, stored_weights(product.reads, along, _decoding(product, along))


def _divided_axis(product: NarrowProduct) -> int | None:
    if product.divisors is None:
        return None
    return DEPTH if product.divisors.shape[DEPTH] > 1 else COLUMNS


def _decoding(product: NarrowProduct, along: int) -> Decoding:
    coding, stored = product.coding, product.codes.dtype

    def direction(axis: int | None) -> Direction:
        if axis is None:
            return Direction.ABSENT
        return Direction.ALONG if axis == along else Direction.ACROSS

    def steps(table: View | None) -> Sequence[int]:
        if table is None:
            return 0, 0
        in_bytes = [stride * ITEMSIZE[table.dtype] for stride in table.strides[-2:]]
        return in_bytes if coding.grouped_axis == DEPTH else in_bytes[::-1]

    is_shared = coding.per_byte > 1 and coding.packed_axis != along
    of_integers = Format.SHARED if is_shared else _PACKED_FORMATS[coding.per_byte]
    rounded = _ROUNDED_FORMATS.get(coding.dtype) if stored == "float32" else None
    scales, zeros = steps(product.scales), steps(product.zeros)
    return Decoding(
        bits=product.bits,
        format=rounded or FLOAT_FORMATS.get(stored, of_integers),
        is_signed=stored == "int8",
        rounding=FLOAT_FORMATS.get(coding.dtype, Format.PLAIN),
        groups=direction(coding.grouped_axis),
        divisors=direction(_divided_axis(product)),
        scale_format=FLOAT_FORMATS[product.scales.dtype] if product.scales else Format.PLAIN,
        scales_down=scales[0],
        scales_across=scales[1],
        zeros_down=zeros[0],
        zeros_across=zeros[1],
    )
