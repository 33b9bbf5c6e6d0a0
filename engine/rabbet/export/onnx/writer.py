"""Appends nodes to one ONNX graph: the model's, or that of a branch or loop."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rabbet.core.context import context
from rabbet.core.errors import locate
from rabbet.core.spec import Value
from rabbet.export.onnx.formulas import find_formula
from rabbet.export.onnx.overlay import Dim, Varying, combine, not_general
from rabbet_kernels.ir.dtypes import INTEGERS, NUMPY, compute_dtype

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "IsInf")
_MAX_BYTES = 2**31 - 2**26  # Protobuf's limit, less room for the nodes.


class Term(NamedTuple):
    """A value of the ONNX graph. Only one that stands for a traced value has a shape."""

    name: str
    dtype: str
    shape: tuple[Dim, ...] = ()
    constant: Any = None


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(NUMPY[dtype])


def carried(dtype: str) -> str:
    """Runtimes have few kernels for narrow types, so those travel between nodes in a wide one."""
    if dtype in INTEGERS and dtype != "int32":
        return "int32" if NUMPY[dtype].itemsize < 4 else "int64"
    return compute_dtype(dtype)


class _Model:
    """What all graphs of a model share."""

    def __init__(self, opset: int, reserved: Collection[str]) -> None:
        self.opset, self.nbytes = opset, 0
        self.initializers: list[onnx.TensorProto] = []
        self.used_names: set[str] = set()
        self.small_constants: dict[Any, Term] = {}
        self.names = (name for i in itertools.count() if (name := f"v{i}") not in reserved)


class Writer:
    def __init__(self, model: _Model, sizes: collections.ChainMap[Varying, Any]) -> None:
        self.model, self.op_name = model, "The model"
        self.nodes: list[onnx.NodeProto] = []
        # For each free size seen so far, its scalar, or a term and the axis to read it from.
        self._sizes = sizes

    @classmethod
    def for_model(cls, opset: int, reserved_names: Collection[str]) -> Writer:
        return cls(_Model(opset, reserved_names), collections.ChainMap())

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{locate(self.op_name)} cannot be exported to ONNX: {reason}.")

    def emit(self, kind: str, inputs: Sequence[Any], dtypes: Sequence[str], **fields: Any) -> Any:
        """An input may be a number, of the type of the terms beside it, or a list of sizes."""
        if not onnx.defs.has(kind, self.model.opset):
            raise self.refusal(f"{kind} needs a later `opset_version` than {self.model.opset}")
        names = [self._operand(x, inputs).name for x in inputs]
        self.model.used_names.update(names)
        outputs = [Term(next(self.model.names), dtype) for dtype in dtypes]
        label = "/".join(filter(None, (context.layer, self.op_name, next(self.model.names))))
        self.nodes.append(helper.make_node(kind, names, [y.name for y in outputs], label, **fields))
        return outputs

    def op(self, kind: str, *inputs: Any, dtype: str = "", **fields: Any) -> Term:
        dtype = dtype or ("bool" if kind in _COMPARISONS else _leading_dtype(inputs))
        (output,) = self.emit(kind, inputs, [dtype], **fields)
        return output

    def _operand(self, x: Any, others: Sequence[Any]) -> Term:
        if isinstance(x, Term):
            return x
        if isinstance(x, list | tuple):
            return self.sizes(x)
        return self.number(x, _leading_dtype(others))

    def cast(self, x: Term, dtype: str) -> Term:
        if x.dtype == dtype:
            return x
        return self.op("Cast", x, dtype=dtype, to=element_type(dtype))._replace(shape=x.shape)

    def store(self, array: Any, dtype: str) -> Term:
        array, model = np.asarray(array, NUMPY[dtype]), self.model
        key = (dtype, array.shape, array.tobytes()) if array.size <= 8 else None
        if key in model.small_constants:
            return model.small_constants[key]
        model.nbytes += array.nbytes
        if model.nbytes > _MAX_BYTES:
            raise ValueError("The model's weights exceed the 2 GiB that an ONNX file can hold.")
        term = Term(next(model.names), dtype, array.shape, array)
        model.initializers.append(numpy_helper.from_array(array, term.name))
        if key:
            model.small_constants[key] = term
        return term

    def number(self, value: float | Varying, dtype: str = "int64") -> Term:
        if not isinstance(value, Varying):
            return self.store(value, dtype)
        if not isinstance(self._sizes.get(value), Term):
            self._sizes[value] = self._compute_size(value)
        return self.cast(self._sizes[value], dtype)

    def _compute_size(self, size: Varying) -> Term:
        if size in self._sizes:
            source, axis = self._sizes[size]
            return self.op("Gather", self.op("Shape", source, dtype="int64"), axis)
        if (formula := find_formula(size, list(self._sizes))) is None:
            raise not_general(self.op_name, "it uses a number that is no sum or product of sizes")
        total = self._fold("Mul", formula.factors, formula.scale, 1)
        total = self._fold("Add", [total, *formula.terms], formula.shift, 0)
        return self._fold("Div", [total], formula.divisor, 1)

    def _fold(self, kind: str, operands: Sequence[Any], last: int, neutral: int) -> Term:
        terms = [x if isinstance(x, Term) else self.number(x) for x in operands]
        terms += [] if last == neutral else [self.number(last)]
        return functools.reduce(functools.partial(self.op, kind), terms)

    def sizes(self, sizes: Sequence[Dim]) -> Term:
        if not any(isinstance(size, Varying) for size in sizes):
            return self.store(sizes, "int64")
        return self.op(
            "Concat", *(self.op("Unsqueeze", self.number(n), [0]) for n in sizes), axis=0
        )

    def reshape(self, x: Term, shape: Sequence[Dim]) -> Term:
        if 0 not in shape and sum(isinstance(size, Varying) for size in shape) == 1:
            shape = [-1 if isinstance(size, Varying) else size for size in shape]
            return self.op("Reshape", x, shape)
        return self.op("Reshape", x, list(shape), allowzero=1)

    def constant(self, value: Value) -> Term:
        """One that varies must be a single number throughout, or an even run of them."""
        constant: Any = value.constant
        if not isinstance(constant, Varying):
            return self.store(constant, value.dtype)
        rows = [array.astype("float64").ravel() for array in constant.values]
        dtype = carried(value.dtype)
        if all(row.size for row in rows):
            starts, steps = [row[0] for row in rows], {d for row in rows for d in np.diff(row)}
            if steps <= {0}:
                return self.op("Expand", self._scalar(starts, dtype), list(value.shape))
            if len(steps) == 1:
                count = self.number(combine(len, Varying(tuple(rows))))
                run = self.op("Mul", self.cast(self.op("Range", 0, count, 1), dtype), steps.pop())
                return self.reshape(self.op("Add", run, self._scalar(starts, dtype)), value.shape)
        raise not_general(self.op_name, "it uses an array that NumPy made from that size")

    def _scalar(self, values: Sequence[float], dtype: str) -> Term:
        if len(set(values)) == 1:
            return self.store(values[0], dtype)
        for power in (1, -1, 2, -2):  # n, 1 / n, sqrt(n) or 1 / sqrt(n), as Python may work out.
            with np.errstate(all="ignore"):
                exact = np.array(values) ** power
            whole = np.round(exact)
            is_root = power == 1 or min(values) > 0
            if is_root and np.isfinite(exact).all() and np.allclose(exact, whole, 3e-7, 0):
                size = self.number(Varying(tuple(map(int, whole))), dtype)
                return size if power == 1 else self.op("Pow", size, 1 / power)
        raise not_general(self.op_name, "it uses a number that Python worked out from that size")

    def define(self, value: Value, term: Term) -> Term:
        """`term` as the value that it stands for, whose free sizes can be read from now on."""
        if value.dtype in INTEGERS:
            term = self.cast(term, value.dtype)  # A narrow one wraps around.
        term = self.cast(term, carried(value.dtype))._replace(shape=value.shape)
        for axis, size in enumerate(value.shape):
            if isinstance(size, Varying):
                self._sizes.setdefault(size, (term, axis))
        return term

    def subgraph(
        self, inputs: Sequence[Value], body: Callable[[Writer, list[Term]], Sequence[Term]]
    ) -> onnx.GraphProto:
        inner = Writer(self.model, self._sizes.new_child())
        inner.op_name = self.op_name
        given = [Term(next(self.model.names), carried(x.dtype), x.shape) for x in inputs]
        results = body(inner, list(map(inner.define, inputs, given)))
        results = [inner.op("Identity", y)._replace(shape=y.shape) for y in results]
        ends = list(map(describe, given)), list(map(describe, results))
        return helper.make_graph(inner.nodes, next(self.model.names), *ends)


def _leading_dtype(inputs: Sequence[Any]) -> str:
    return next((x.dtype for x in inputs if isinstance(x, Term) and x.dtype != "bool"), "bool")


def describe(term: Term, labels: dict[Varying, str] | None = None) -> onnx.ValueInfoProto:
    shape = [(labels or {}).get(n) if isinstance(n, Varying) else n for n in term.shape]
    return helper.make_tensor_value_info(term.name, element_type(term.dtype), shape)
