"""Finds the epilogues that a kernel can apply in registers (c/stages.h)."""

from collections.abc import Sequence

import numpy as np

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
CONSTANTS = {name: i for i, name in enumerate([*_STAGES, "STAGE_COUNT"])}
_COMMUTATIVE = "add", "multiply"


def _cover(operand: View) -> str | None:
    covers: dict[tuple[int, ...], str] = {
        (operand.shape[1], 1): _ALIKE,
        (0, 1): _PER_COLUMN,
        (0, 0): _FIXED,
    }
    return covers.get(operand.strides)


def list_stages(loop: Epilogue, matrices: Sequence[View]) -> View | None:
    """The position of each stage's operand or else -1, if the loop's ops are stages in order."""
    if {view.dtype for view in matrices} | {each.dtype for each in loop.body} != {"float32"}:
        return None
    product = value = loop.reads.index(loop.product)
    positions, later = np.full(len(_STAGES), -1, np.int64), enumerate(_STAGES.values())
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
    return View.of_constant(positions)
