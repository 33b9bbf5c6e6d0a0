"""Finds the epilogues so plain that they need no code of their own (c/stages.h)."""

from collections.abc import Sequence

import numpy as np

from rabbet_kernels.cpu.launch import Kernel
from rabbet_kernels.cpu.library import Library, library_source
from rabbet_kernels.cpu.products import ROW_VECTORS
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Epilogue

_PER_COLUMN, _FIXED, _ALIKE = "per column", "fixed", "alike"
# In the order in which they run: each one's op, and how its operand covers the result.
_STAGES = {
    "BIAS": ("add", _PER_COLUMN),
    "FIRST_RECTIFIER": ("rectify", _FIXED),
    "MEAN": ("subtract", _PER_COLUMN),
    "SCALE": ("multiply", _PER_COLUMN),
    "OFFSET": ("add", _PER_COLUMN),
    "RESIDUAL": ("add", _ALIKE),
    "LAST_RECTIFIER": ("rectify", _FIXED),
}
_WORDS = *_STAGES, "RESULT_POSITION", "ROW_STRIDE"
CONSTANTS = {
    "STAGE_COUNT": len(_STAGES),
    "ROW_VECTORS": ROW_VECTORS,
    **{name: i for i, name in enumerate(_WORDS)},
}
LIBRARY = Library(("stages.c",), {}, CONSTANTS, contracts=False)
_COMMUTATIVE = "add", "multiply"


def _cover(operand: View) -> str | None:
    covers: dict[tuple[int, ...], str] = {
        (operand.shape[1], 1): _ALIKE,
        (0, 1): _PER_COLUMN,
        (0, 0): _FIXED,
    }
    return covers.get(operand.strides)


def staged_epilogue(target: Target) -> Kernel:
    return Kernel(library_source(LIBRARY, target, "float32"), "staged_epilogue")


def list_stages(loop: Epilogue, matrices: Sequence[View]) -> View | None:
    """The `_WORDS`, if the loop's ops are stages in order. A stage's is its operand, or else -1."""
    if {view.dtype for view in matrices} | {each.dtype for each in loop.body} != {"float32"}:
        return None
    product = value = loop.reads.index(loop.product)
    positions, later = [-1] * len(_STAGES), enumerate(_STAGES.values())
    for register, (op, _, registers) in enumerate(loop.body, start=len(loop.reads)):
        first, other = registers[0], registers[-1]
        if other == value and op in _COMMUTATIVE:
            first, other = other, first
        if first != value or other == product or other >= len(loop.reads):
            return None
        wanted = op, _cover(matrices[other])
        if (stage := next((i for i, each in later if each == wanted), None)) is None:
            return None
        positions[stage], value = other, register
    if [result.register for result in loop.results] != [value]:
        return None
    return View.of_constant(np.array([*positions, product, matrices[product].shape[1]], np.int64))
