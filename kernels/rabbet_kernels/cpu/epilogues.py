"""Hands a pointwise loop to the launch that makes its operand."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rabbet_kernels.common.expressions import DTYPES
from rabbet_kernels.cpu.bytecode import translate
from rabbet_kernels.cpu.epilogue_source import epilogue_kernel
from rabbet_kernels.cpu.launch import Kernel, Launch
from rabbet_kernels.cpu.loop_source import Access, Pointer
from rabbet_kernels.cpu.stages import list_stages, staged_epilogue
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import ITEMSIZE
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Epilogue

# With fewer, a loop of its own is faster, if it has several rows to lay its vectors across.
_MIN_COLUMNS = 8


def _access(matrix: View) -> Access:
    down, across = matrix.strides
    return Access.CONTIGUOUS if across else Access.PER_ROW if down else Access.FIXED


def _as_matrix(view: View, columns: int) -> View | None:
    """None unless each row is contiguous or all one element."""
    matrix = view.reshape((view.size // columns, columns))
    is_usable = matrix is not None and matrix.strides[1] in (0, 1) and view.dtype in DTYPES
    return matrix if is_usable else None


def _heir(loop: Epilogue) -> View | None:
    """An output in which the kernel can leave the product, for the loop to overwrite."""
    size = ITEMSIZE[loop.product.dtype]  # Sums of int8 mostly end as float32.
    alike = (v for v in loop.writes if ITEMSIZE[v.dtype] == size and v.is_contiguous)
    return next(alike, None) if loop.is_only_reader else None


def _generated(target: Target, loop: Epilogue, matrices: Sequence[View]) -> Kernel:
    pointers = tuple(Pointer(i, view.dtype, _access(view)) for i, view in enumerate(matrices))
    per_column = frozenset(i for i, view in enumerate(matrices) if view.strides == (0, 1))
    kernel = epilogue_kernel(target.vector_bytes, pointers, per_column, loop.body, loop.results)
    repeated = per_column if matrices[0].shape[0] > 1 else frozenset()
    return kernel._replace(bytecode=translate(pointers, repeated, loop.body, loop.results))


def with_epilogue(target: Target, launch: Launch, loop: Epilogue) -> Launch | None:
    """None if the launch cannot take the loop."""
    product, columns = loop.product, launch.result_columns
    if not columns or columns < min(_MIN_COLUMNS, product.size):
        return None
    *others, result = launch.writes
    if result.buffer is not product.buffer or result.size != product.size:
        return None
    views = [_as_matrix(view, columns) for view in (*loop.reads, *loop.writes)]
    matrices = [view for view in views if view is not None]
    if len(matrices) < len(views):
        return None

    heir = _heir(loop)
    stages = None if heir is None else list_stages(loop, matrices)
    kernel = staged_epilogue(target) if stages else _generated(target, loop, matrices)
    row_strides = View.of_constant(np.array([view.strides[0] for view in matrices], np.int64))
    if heir is not None:
        result = result._replace(buffer=heir.buffer, offset=heir.offset + result.offset)
        matrices[loop.reads.index(product)] = heir
    reads = [view for view in loop.reads if view is not product]
    writes = [view for view in loop.writes if view is not heir]
    return dataclasses.replace(
        launch,
        reads=(*launch.reads, *reads),
        writes=(*others, result, *writes),
        result_columns=0,
        epilogue=(kernel, stages, kernel.bytecode, *matrices, row_strides),
        own_operands=(*launch.reads, *others, result),
    )
