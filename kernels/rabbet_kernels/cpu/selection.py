"""Which C kernel serves which primitive. It follows from the target and the call alone."""

import functools
from collections.abc import Callable, Collection

from rabbet_kernels.common import expressions
from rabbet_kernels.common.expansion import widened
from rabbet_kernels.cpu import (
    attention,
    caches,
    convolution,
    depthwise,
    indexing,
    multiply,
    narrow,
    pooling,
    resampling,
    sparse_convolution,
    winograd,
    winograd_sequences,
)
from rabbet_kernels.cpu.library import C_TYPES
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import HALVES
from rabbet_kernels.ir.plan import Call, Step

_FLOATS = ("float32", "float64")


def _convolve(target: Target, call: Call) -> list[Step]:
    methods = depthwise, winograd, winograd_sequences
    method = next((method for method in methods if method.suits(call)), convolution)
    if method is convolution and multiply.is_better_widened(call):
        return widened(call, "float32")
    steps: list[Step] = method.PASSES[call.op](target, call)
    return steps


_KERNELS: dict[str, tuple[Collection[str], Callable[[Target, Call], list[Step]]]] = {
    "matmul": (multiply.DTYPES, multiply.matmul),
    "narrow_matmul": (narrow.DTYPES, narrow.narrow_matmul),
    **dict.fromkeys(convolution.PASSES, ((*_FLOATS, *HALVES), _convolve)),
    **dict.fromkeys(pooling.LIBRARY.kernels, (pooling.LIBRARY.dtypes, pooling.pool)),
    "warp": (_FLOATS, resampling.warp),
    "blend": (_FLOATS, resampling.blend),
    "attention": (("float32", *HALVES), attention.attention),
    "attention_grad": (("float32", *HALVES), attention.attention_grad),
    "sparse_conv_input_grad": (("float32", *HALVES), sparse_convolution.input_grad),
    "sparse_conv_kernel_grad": (("float32", *HALVES), sparse_convolution.kernel_grad),
    "check_index": (C_TYPES, indexing.check_index),
    "gather": (expressions.DTYPES, indexing.gather),
    "scatter": ((*C_TYPES, *HALVES), indexing.scatter),
    "empty_caches": (("int32",), caches.empty),
    "grow_cache": (("float32", *HALVES), caches.grow),
    "cumsum": (C_TYPES, indexing.cumsum),
    "argsort": (C_TYPES, indexing.argsort),
    "random_bits": (C_TYPES, indexing.random_bits),
}
EPILOGUE_OPS = frozenset(
    {"matmul", "narrow_matmul", "average_pool", "max_pool", *convolution.PASSES}
)


def kernels_for(target: Target) -> dict[str, tuple[Collection[str], Callable[[Call], list[Step]]]]:
    """As `Device.kernels` has them."""
    return {
        op: (dtypes, functools.partial(expand, target)) for op, (dtypes, expand) in _KERNELS.items()
    }
