"""Writes the C of an epilogue: a loop's body, applied to one block of a matrix."""

import functools

from rabbet_kernels.common.expressions import indent, render_body
from rabbet_kernels.common.naming import digest
from rabbet_kernels.cpu.launch import Kernel
from rabbet_kernels.cpu.loop_source import (
    Access,
    Pointer,
    generated_source,
    subnormal_bits,
    whole_or_partial,
)
from rabbet_kernels.ir.plan import Instruction, Result

_BAND = 12  # Rows that share one load of a bias. More would evict each other's cache lines.


@functools.lru_cache(maxsize=1024)
def epilogue_kernel(
    vector_bytes: int,
    operands: tuple[Pointer, ...],
    per_column: frozenset[int],
    body: tuple[Instruction, ...],
    results: tuple[Result, ...],
) -> Kernel:
    """`operands` are the loop's reads and then its writes, none of them strided. Those at the
    positions `per_column` are the same in every row. The function's last operand holds the
    distance from row to row of each of the others."""
    reads, writes = operands[: -len(results)], operands[-len(results) :]
    moving = [x for x in operands if x.access is not Access.FIXED and x.position not in per_column]
    # The next block most likely lies below this one. It arrives while the kernel works on that.
    streamed = [x for x in moving if x.moves_along_row]

    def start(x: Pointer, shift: str = "") -> str:
        return f"{x.dtype}_s *p{x.position} = ({x.dtype}_s *)operands[{x.position}]{shift};"

    def splats(access: Access) -> list[str]:
        return [f"const {t}_v v{i} = splat_{t}(p{i});" for i, t, own in reads if own is access]

    def loads(is_per_column: bool) -> list[str]:
        chosen = [x for x in reads if x.moves_along_row and (x not in moving) == is_per_column]
        whole, partial = ([f"v{x.position} = {x.load(n)};" for x in chosen] for n in counts)
        return [*(f"{t}_v v{i};" for i, t, _ in chosen), *whole_or_partial(whole, partial)]

    def stores(count: str) -> list[str]:
        dtypes = [x.dtype for x in reads] + [x.dtype for x in body]
        return [x.store(f"v{i}", count, dtypes[i]) for x, (i, _) in zip(writes, results)]

    counts = "LANES", "columns - c"
    per_vector = [
        *splats(Access.PER_ROW),
        *(f"__builtin_prefetch(p{i} + c + rows * row{i}, 0, 2);" for i, _, _ in streamed),
        *loads(is_per_column=False),
        *render_body([x.dtype for x in reads], body),
        *whole_or_partial(*map(stores, counts)),
        *(f"p{i} += row{i};" for i, _, _ in moving),
    ]
    per_band = [
        *(start(x, f" + top * row{x.position}") for x in moving),
        *loads(is_per_column=True),
        f"for (i64 left = least({_BAND}, end - top); left; left--) {{",
        *indent(per_vector),
        "}",
    ]
    lines = [
        *(f"const i64 row{i} = ((i64 *)operands[{len(operands)}])[{i}];" for i, _, _ in moving),
        *(start(x) for x in operands if x not in moving),
        *splats(Access.FIXED),
        "const i64 end = first_row + rows;",
        "columns += first_column;",
        f"for (i64 top = first_row; top < end; top += {_BAND})",
        "    for (i64 c = first_column; c < columns; c += LANES) {",
        *indent(indent(per_band)),
        "    }",
    ]
    block = "\n".join(indent(lines))
    name = f"epilogue_{digest(block.encode())}"
    text = f"EPILOGUE({name}) {{\n{block}\n}}"
    if bits := subnormal_bits(body):
        text = (
            f"OUT_OF_LINE EPILOGUE({name}_block) {{\n{block}\n}}\nEPILOGUE({name}) {{\n"
            f"    const i64 mode = float_mode();\n    set_float_mode(mode & ~{bits});\n"
            f"    {name}_block(operands, first_row, first_column, rows, columns);\n"
            "    set_float_mode(mode);\n}"
        )
    return Kernel(generated_source(vector_bytes, f'#include "epilogue.h"\n{text}'), name)
