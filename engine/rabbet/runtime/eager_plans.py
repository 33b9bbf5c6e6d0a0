"""The plans of eager work: one op, or a few element-wise ones. The latest used are kept."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Internal, Movement, Primitive
from rabbet.core.spec import Spec, Value
from rabbet.core.tensors import Tensor
from rabbet.runtime.proving import compile_proven
from rabbet_kernels.common.device import Device, Use
from rabbet_kernels.common.program import NO_VARIABLES, Program, Storage
from rabbet_kernels.ir.dtypes import NAMES, Array, Shape
from rabbet_kernels.ir.memory import Buffer, View

_KEPT_PLANS = 1024


class Op(NamedTuple):
    """Its `operands` are positions among the given arrays, followed by all ops' results."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[int, ...]
    results: tuple[Spec, ...]


# The shape and dtype of a given array, and unless it is contiguous, its strides in elements.
_Layout = tuple[Shape, np.dtype[Any], Shape | None]


class _InternalMovement(Internal, Movement):
    pass


def _strided_shape(memory: Tensor, *, shape: Shape, strides: Shape) -> Spec:
    return Spec(shape, memory.dtype)


def _strided_view(memory: View, *, shape: Shape, strides: Shape) -> View:
    before = sum((1 - size) * stride for size, stride in zip(shape, strides) if stride < 0)
    return memory.restride(shape, strides, before)


# An array, given all the memory from its lowest element to its highest.
_strided = _InternalMovement("strided", _strided_shape, view=_strided_view)


def _memory_under(array: Array) -> tuple[Array, Shape]:
    """That memory, and the array's strides. So a transpose, slice or broadcast is not copied."""
    size = array.itemsize
    strides = tuple(0 if n == 1 else step // size for n, step in zip(array.shape, array.strides))
    rising = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in strides)]
    count = 1 + sum((n - 1) * abs(step) for n, step in zip(array.shape, strides))
    first = rising[(*[0] * array.ndim, None)].view(np.uint8)  # `as_strided` refuses some float8.
    return np.lib.stride_tricks.as_strided(first, (count * size,), (1,)).view(array.dtype), strides


@functools.lru_cache(maxsize=_KEPT_PLANS)
def _program(
    device: Device, layouts: tuple[_Layout, ...], ops: tuple[Op, ...], wanted: tuple[int, ...]
) -> Program:
    values = [Value(shape, NAMES[dtype]) for shape, dtype, _ in layouts]
    inputs, nodes = list(values), []
    for i, (shape, dtype, strides) in enumerate(layouts):
        if strides is not None:
            _, nbytes = View(Buffer(0), NAMES[dtype], shape, strides).reach
            inputs[i] = Value((nbytes // dtype.itemsize,), NAMES[dtype])
            params = {"shape": shape, "strides": strides}
            nodes.append(Node(_strided, (inputs[i],), params, (values[i],), layer=""))
    for op in ops:
        operands = tuple(values[i] for i in op.operands)
        results = tuple(Value(*spec) for spec in op.results)
        nodes.append(Node(op.primitive, operands, dict(op.params), results, layer=""))
        values += results
    graph = Graph(tuple(inputs), tuple(nodes), tuple(values[i] for i in wanted))
    return device.load(compile_proven(graph, 0, 0, device), Use.OP)


def run_ops(
    device: Device, arrays: Sequence[Storage], ops: tuple[Op, ...], wanted: tuple[int, ...]
) -> Sequence[Storage]:
    """The results at the positions in `wanted`."""
    inputs, layouts = [], list[_Layout]()
    for array in arrays:
        given, strides = array, None
        if isinstance(array, np.ndarray) and not array.flags.c_contiguous and array.flags.aligned:
            given, strides = _memory_under(array)
        inputs.append(given)
        layouts.append((array.shape, array.dtype, strides))
    return _program(device, tuple(layouts), ops, wanted).run(NO_VARIABLES, inputs)
