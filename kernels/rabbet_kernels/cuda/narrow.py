"""A row, or a few, times quantized or 16-bit weights that are read as they are stored."""

import dataclasses
import math
from typing import NamedTuple

from rabbet_kernels.common.device import Kernels
from rabbet_kernels.common.expansion import ceil_div, combine_partials, contiguous
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cuda import byte_products
from rabbet_kernels.cuda.alignment import alignment
from rabbet_kernels.cuda.array import Gpu
from rabbet_kernels.cuda.blas import blas_dtypes
from rabbet_kernels.cuda.card import Card
from rabbet_kernels.cuda.launch import BLOCK_THREADS, Launch, Library, entry_point
from rabbet_kernels.ir.dtypes import HALVES, ITEMSIZE, LONG_SUM
from rabbet_kernels.ir.memory import View, merge_axes
from rabbet_kernels.ir.narrow import COLUMNS, DEPTH, Coding, NarrowProblem, NarrowProduct
from rabbet_kernels.ir.plan import Call, Step, Trial

FAST_PATH = "narrow_weights"

# Each row decodes the weights anew. To widen them for cuBLAS moves 5 to 17 times their bytes.
_MAX_ROWS = 8
_MIN_WEIGHTS = 4 * BLOCK_THREADS  # In a stack of smaller matrices, most threads would be idle.
_TEAM_THREADS, _LINES_AT_ONCE = 8, 4
_TEAMS = BLOCK_THREADS // _TEAM_THREADS
_VECTOR_BYTES, _VECTOR_WEIGHTS = 16, 16  # Each weight needs up to four registers.
_BLOCKS_PER_MULTIPROCESSOR = 4
_ABSENT = {
    "scales": "NO_FLOATS",
    "zeros": "NO_FLOATS",
    "groups": "NO_GROUPS",
    "divisors": "NO_FLOATS",
}


class NarrowAxis(NamedTuple):
    """Its size, and each operand's stride along it."""

    size: int = 1
    a: int = 0
    codes: int = 0
    scales: int = 0
    zeros: int = 0
    groups: int = 0
    divisors: int = 0
    c: int = 0


class NarrowArgs(Struct):
    outer_batch: NarrowAxis
    inner_batch: NarrowAxis
    rows: NarrowAxis
    depth: NarrowAxis
    columns: NarrowAxis
    tiles: int
    tile_columns: int
    part_depth: int
    part_stride: int


_LIBRARY = Library("narrow.cu", (NarrowArgs,))


class Variant(NamedTuple):
    """What a kernel's source depends on."""

    coding: Coding
    a_dtype: str
    codes_dtype: str
    line_axis: int  # Along which the codes lie closest.
    has_vectors: bool = True
    divided_axis: int | None = None
    scales_dtype: str | None = None

    @property
    def codes_per_element(self) -> int:
        """Along a line."""
        return self.coding.per_byte if self.coding.packed_axis == self.line_axis else 1

    @property
    def vector(self) -> int:
        """The stored elements that a thread loads at once."""
        most = _VECTOR_BYTES // ITEMSIZE[self.codes_dtype]
        return min(most, _VECTOR_WEIGHTS // self.codes_per_element) if self.has_vectors else 1

    def form(self) -> str:
        def direction(axis: int | None) -> str:
            return {None: "NOWHERE", self.line_axis: "ALONG_LINES"}.get(axis, "ACROSS_LINES")

        axes = self.coding.packed_axis, self.coding.grouped_axis, self.divided_axis
        parts = [f"{self.coding.dtype}_s", self.vector, self.coding.per_byte, *map(direction, axes)]
        parts += [_TEAM_THREADS, _LINES_AT_ONCE, BLOCK_THREADS]
        return f"NarrowForm<{', '.join(map(str, parts))}>"


def suits(card: Card, problem: NarrowProblem) -> bool:
    if problem.depth * problem.columns < _MIN_WEIGHTS:
        return False
    if problem.rows > _MAX_ROWS:
        return byte_products.suits(card, problem)
    dtype = problem.coding.dtype
    is_for_cublas = problem.codes_dtype == dtype and dtype in blas_dtypes(card)
    return card.allows(FAST_PATH) and not is_for_cublas


def _variant(product: NarrowProduct) -> Variant:
    codes, divisors = product.codes, product.divisors
    line_axis = min(COLUMNS, DEPTH, key=lambda i: (codes.shape[i] == 1, abs(codes.strides[i])))
    variant = Variant(
        product.coding,
        product.a.dtype,
        codes.dtype,
        line_axis,
        divided_axis=divisors and (DEPTH if divisors.shape[DEPTH] > 1 else COLUMNS),
        scales_dtype=product.scales and product.scales.dtype,
    )
    steps = [stride for size, stride in zip(codes.shape, codes.strides) if size > 1]
    if codes.strides[line_axis] != 1 or codes.shape[line_axis] == 1:
        return variant._replace(has_vectors=False)
    steps.remove(1)
    common = math.gcd(alignment(codes) // ITEMSIZE[codes.dtype], codes.shape[line_axis], *steps)
    return variant._replace(has_vectors=common % variant.vector == 0)


def _operands(product: NarrowProduct) -> dict[str, View]:
    """Those that it has, in the kernel's order."""
    views = {name: getattr(product, name) for name in NarrowAxis._fields[1:]}
    return {name: view for name, view in views.items() if view is not None}


def _axis(product: NarrowProduct, size: int, **axes: int | None) -> NarrowAxis:
    """`axes` says which axis it is of each operand that has it."""
    strides = {
        name: view.strides[axis]
        for name, view in _operands(product).items()
        if (axis := axes.get(name)) is not None and view.shape[axis] > 1
    }
    return NarrowAxis(size, **strides)


def _axis_of_weights(product: NarrowProduct, size: int, axis: int, **others: int) -> NarrowAxis:
    groups = -1 if product.coding.grouped_axis == axis else None
    like_weights = dict.fromkeys(("codes", "scales", "zeros", "divisors"), axis)
    return _axis(product, size, groups=groups, **like_weights, **others)


def _batch(product: NarrowProduct) -> list[NarrowAxis]:
    names = _operands(product)
    sizes = enumerate(product.c.shape[:-2])
    axes = merge_axes(_axis(product, size, **dict.fromkeys(names, i)) for i, size in sizes)
    return [NarrowAxis(*axis) for axis in axes]


def _part_depth(card: Card, depth: int, blocks: int, step: int, summers: int) -> int:
    """Short enough that the parts fill the card, and that no thread's sum is long."""
    parts = max(_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors // blocks, 1)
    return step * ceil_div(min(ceil_div(depth, parts), summers * LONG_SUM), step)


def _launches(card: Card, call: Call) -> list[Step]:
    steps: list[Step] = []
    product = NarrowProduct.of_call(call)
    if product.rows > _MAX_ROWS and byte_products.suits(card, product.problem):
        return byte_products.multiply(product)
    if len(_batch(product)) > 2:
        dense = dataclasses.replace(call, reads=contiguous(call.reads, steps))
        product = NarrowProduct.of_call(dense)
    variant, c = _variant(product), product.c
    team_width = _TEAM_THREADS * variant.vector * variant.codes_per_element
    if variant.line_axis == COLUMNS:
        function, tile_columns = "narrow_in_rows", team_width
        step, summers = _TEAMS * _LINES_AT_ONCE, _TEAMS
    else:
        function, tile_columns = "narrow_in_columns", _TEAMS * _LINES_AT_ONCE
        step, summers = team_width, _TEAM_THREADS
    tiles = ceil_div(product.columns, tile_columns)
    blocks = tiles * (c.size // product.columns)
    part_depth = _part_depth(card, product.depth, blocks, step, summers)
    parts = ceil_div(product.depth, part_depth)
    sums = c if parts == 1 else View.fresh((parts, *c.shape), c.dtype)
    outer_batch, inner_batch = [NarrowAxis(), NarrowAxis(), *_batch(product)][-2:]
    args = NarrowArgs(
        outer_batch=outer_batch,
        inner_batch=inner_batch,
        rows=_axis(product, product.rows, a=-2, c=-2),
        depth=_axis_of_weights(product, product.depth, DEPTH, a=-1),
        columns=_axis_of_weights(product, product.columns, COLUMNS),
        tiles=tiles,
        tile_columns=tile_columns,
        part_depth=part_depth,
        part_stride=c.size,
    )
    pointers = _ABSENT | {name: f"p{i}" for i, name in enumerate(_operands(product))}
    operands = f"narrow_operands({', '.join(pointers[name] for name in NarrowAxis._fields[1:])})"
    body = [f"{function}<{variant.form()}>({operands}, args);"]
    dtypes = [view.dtype for view in product.reads]
    kernel = entry_point(function, dtypes, [c.dtype], NarrowArgs.__name__, body, _LIBRARY)
    launch = Launch(product.reads, (sums,), kernel, args.words(), blocks * parts)
    launch.trial = Trial(FAST_PATH, variant)
    return [*steps, launch] if parts == 1 else [*steps, launch, combine_partials(sums, c)]


def kernels(gpu: Gpu, card: Card) -> Kernels:
    return {"narrow_matmul": ({"float32", *HALVES, "int8"}, lambda call: _launches(card, call))}
