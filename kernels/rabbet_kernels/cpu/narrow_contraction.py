"""Launches of the products that convert their operands block by block: narrow_contraction.c for
halves and coded weights, contraction_of_pairs.c for bfloat16, and contraction_of_bytes.c for int8.
"""

from collections.abc import Callable
from typing import NamedTuple

from rabbet_kernels.common.product import Product
from rabbet_kernels.common.structs import Struct
from rabbet_kernels.cpu import contraction, decoding
from rabbet_kernels.cpu.contraction import (
    ContractArgs,
    Conversion,
    PanelStrides,
    contract_args,
    count_tasks,
    depth_parts,
    packed_ahead,
    share_by_rows,
)
from rabbet_kernels.cpu.decoding import FLOAT_FORMATS, Format, StoredWeights, decodable, laid_out
from rabbet_kernels.cpu.library import Library
from rabbet_kernels.cpu.products import in_parts
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.narrow import NarrowProblem, NarrowProduct
from rabbet_kernels.ir.plan import Loop, Step

_MAX_COLUMNS, _MAX_KEPT_SUMS = 1024, 80 << 10  # Of a block.
_MAX_WIDENED_AHEAD = 1 << 22  # Elements of b, such as an RNN's weights. A larger copy is too dear.
_ROWS_WORTH_A_CAST = 256
_ROWS_WORTH_PAIRING = 16  # On each call, where b could be widened once.
_WHOLE_WORD = 4  # So many depths end on a byte of codes, and on a word of bytes.


class Storage(NamedTuple):
    format: int
    is_transposed: int
    end: int  # In bytes from the first element. Whatever lies before it may be read.


class ContractHalvesArgs(Struct):
    product: ContractArgs
    a: Storage
    b: Storage
    c_format: int


class ContractCodesArgs(Struct):
    halves: ContractHalvesArgs
    weights: StoredWeights


class ContractBytesArgs(Struct):
    product: ContractArgs
    # As `Storage` has them.
    a_end: int
    b_end: int


_CONSTANTS = {**contraction.CONSTANTS, **decoding.CONSTANTS, "MAX_KEPT_SUMS": _MAX_KEPT_SUMS}
FLOATS = Library(
    ("narrow_contraction.c",),
    {"contract_halves": ContractHalvesArgs, "contract_codes": ContractCodesArgs},
    {**_CONSTANTS, "DECODES": 1},
)
PAIRS = Library(("contraction_of_pairs.c",), {"contract_pairs": ContractHalvesArgs}, _CONSTANTS)
BYTES = Library(
    ("contraction_of_bytes.c",),
    {"contract_bytes": ContractBytesArgs},
    contraction.CONSTANTS,
    dtypes=("int32",),
    uses_dots=True,
)


def _end(view: View) -> int:
    before, nbytes = view.reach
    return nbytes - before


def _halves_args(args: ContractArgs, a: View, b: View, c_dtype: str) -> ContractHalvesArgs:
    a_is_transposed = args.depth.axes[-1].a_stride != 1 == args.row.axes[-1].a_stride
    return ContractHalvesArgs(
        product=args,
        a=Storage(FLOAT_FORMATS[a.dtype], a_is_transposed, _end(a)),
        b=Storage(FLOAT_FORMATS.get(b.dtype, Format.BYTES), args.b_column_stride != 1, _end(b)),
        c_format=FLOAT_FORMATS[c_dtype],
    )


def _launches(
    target: Target,
    name: str,
    product: Product,
    reads: tuple[View, ...],
    conversion: Conversion,
    wrap: Callable[[ContractArgs], Struct],
    b_panels: PanelStrides,
) -> list[Step]:
    """`wrap` makes the arguments of the kernel of that name."""
    parts = depth_parts(product, conversion.depth_granule)
    product, written, after = in_parts(target, contraction.LIBRARY, product, parts.pieces)
    args = contract_args(target, product, parts, b_panels, conversion)
    launch = next(each for each in (FLOATS, PAIRS, BYTES) if name in each.kernels).launch(
        target,
        name,
        product.accumulator,
        reads,
        (written,),
        wrap(args),
        count_tasks(args),
        result_columns=args.result_columns,
    )
    share_by_rows(launch, product, args, conversion, wrap)
    return [launch, *after]


def contract_halves(target: Target, product: Product) -> list[Step]:
    """For b and c of one 16-bit dtype, and an a of that or of float32."""
    a, b, c = product.reads_of_a[-1], product.b, product.c
    before, after = list[Step](), list[Step]()
    may_widen_ahead = product.pack_b_ahead and b.size <= _MAX_WIDENED_AHEAD
    repays_pairing = product.rows >= _ROWS_WORTH_PAIRING or not may_widen_ahead
    in_pairs = a.dtype in target.quick_halves and repays_pairing
    product = product._replace(pack_b_ahead=may_widen_ahead and not in_pairs)
    if depth_parts(product).pieces > 1:
        product = product._replace(c=View.fresh(c.shape, product.accumulator))
        after.append(Loop.copy(product.c, c))
    b_panels, c_dtype = PanelStrides(), product.c.dtype
    if product.pack_b_ahead:
        product, b, b_panels = packed_ahead(target, product, before)

    def wrap(args: ContractArgs) -> ContractHalvesArgs:
        return _halves_args(args, a, b, c_dtype)

    kept_sums = _MAX_KEPT_SUMS if c_dtype in HALVES else 0
    name, depths = ("contract_pairs", 2) if in_pairs else ("contract_halves", 1)
    conversion = Conversion(a.dtype in HALVES, depths, depths, _MAX_COLUMNS, kept_sums)
    steps = _launches(target, name, product, (*product.reads_of_a, b), conversion, wrap, b_panels)
    return [*before, *steps, *after]


def suits(target: Target, problem: NarrowProblem) -> bool:
    """Floats stay in a `matmul`, which rounds its own result. If they must be cast, then enough
    rows repay a pass for that, as does a quicker kernel."""
    if problem.codes_dtype not in FLOAT_FORMATS:
        return True
    if problem.coding.dtype in (problem.codes_dtype, *target.quick_halves):
        return False
    return problem.rows < _ROWS_WORTH_A_CAST


def contract_weights(target: Target, narrow: NarrowProduct) -> list[Step]:
    copies: list[Step] = []
    narrow, weights = decodable(narrow, copies)
    a, codes, is_exact = narrow.a, narrow.codes, narrow.coding.dtype == "int32"
    a = laid_out(a, -1, copies) if is_exact else a
    b = codes.restride((*codes.shape[:-2], narrow.depth, narrow.columns), codes.strides)

    def wrap(args: ContractArgs) -> Struct:
        if is_exact:
            return ContractBytesArgs(product=args, a_end=_end(a), b_end=_end(codes))
        return ContractCodesArgs(halves=_halves_args(args, a, codes, "float32"), weights=weights)

    conversion = Conversion(
        copies_a=a.dtype != "float32",
        depths_per_element=2 if is_exact else 1,
        depth_granule=_WHOLE_WORD,
        most_columns=_MAX_COLUMNS,
    )
    name, reads = "contract_bytes" if is_exact else "contract_codes", narrow._replace(a=a).reads
    product = Product.of_matrices(a, b, narrow.c)
    return copies + _launches(target, name, product, reads, conversion, wrap, PanelStrides())
