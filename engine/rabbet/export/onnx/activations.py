"""Finds the activations that ONNX has an operator for. Runtimes have those only for float32."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from rabbet.core.graph import Node
from rabbet.core.spec import Value
from rabbet.export.onnx.editing import Editor, Operator, Rule, constant, known
from rabbet.export.onnx.patterns import Constant, Pattern, Scalar, axes_of, match_operands, number
from rabbet.export.onnx.writer import Term, Writer, carried

_TANH_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _write(kind: str, w: Writer, *inputs: Term, **attributes: Any) -> Term:
    if kind == "Gelu" and w.model.opset < 20:
        return _spelled_gelu(w, *inputs, **attributes)
    return w.op(kind, *inputs, **attributes)


def _spelled_gelu(w: Writer, x: Term, *, approximate: str) -> Term:
    """In the order of ops that runtimes recognize."""
    if approximate == "none":
        curve = w.op("Erf", w.op("Div", x, math.sqrt(2)))
    else:
        cubic = w.op("Add", x, w.op("Mul", w.op("Pow", x, 3), _CUBIC))
        curve = w.op("Tanh", w.op("Mul", cubic, _TANH_SCALE))
    return w.op("Mul", w.op("Mul", x, 0.5), w.op("Add", curve, 1))


@functools.cache
def _operator(kind: str) -> Operator:
    write = functools.partial(_write, kind)
    return Operator(kind, write=write, is_elementwise=not kind.endswith("Softmax"))


x, _alpha, _beta, _slopes = Pattern(), Scalar(), Scalar(), Constant()
_is_positive = Pattern("less", 0, x)
_ramp = Pattern("rectify", x + 3, 6)
_hard_sigmoid = Pattern("HardSigmoid", x)
_SIXTHS = {"alpha": 1 / 6, "beta": 0.5}

# A formula, the operator for it, and that one's attributes. `Swish` is left out, since runtimes
# fuse its formula themselves, and ONNX Runtime runs that faster.
_ACTIVATIONS: list[tuple[Pattern, str, dict[str, Any]]] = [
    (x * Pattern("normal_cdf", x), "Gelu", {"approximate": "none"}),
    (
        x * (0.5 * Pattern("tanh", _TANH_SCALE * (x + _CUBIC * (x * x * x))) + 0.5),
        "Gelu",
        {"approximate": "tanh"},
    ),
    (Pattern("where", Pattern("less_equal", 0, x), x, x * _alpha), "LeakyRelu", {"alpha": _alpha}),
    (
        Pattern(
            "where",
            _is_positive,
            x,
            _alpha * Pattern("expm1", Pattern("where", _is_positive, 0, x)),
        ),
        "Elu",
        {"alpha": _alpha},
    ),
    (_ramp / 6, "HardSigmoid", _SIXTHS),
    (_ramp * (1 / 6), "HardSigmoid", _SIXTHS),
    (x * _hard_sigmoid, "HardSwish", {}),
    (x * _ramp / 6, "HardSwish", {}),
    (x / (1 + Pattern("abs", x)), "Softsign", {}),
    (
        Pattern("maximum", x, 0)
        + Pattern("log1p", Pattern("exp", Pattern("negative", Pattern("abs", x)))),
        "Softplus",
        {},
    ),
    (x * Pattern("tanh", Pattern("Softplus", x)), "Mish", {}),
]
_CLIP = Pattern("minimum", Pattern("maximum", x, _alpha), _beta)
_PRELU = Pattern("rectify", x, math.inf) + _slopes * Pattern(
    "rectify", Pattern("negative", x), math.inf
)

_peak = Pattern("reduce_max", x)
_shifted = x - _peak
_powers = Pattern("exp", _shifted)
_total = Pattern("reduce_sum", _powers)
_SOFTMAXES = {"Softmax": _powers / _total, "LogSoftmax": _shifted - Pattern("log", _total)}


def _found(editor: Editor, formula: Pattern, node: Node) -> dict[Pattern, Value] | None:
    (y,) = node.outputs
    found = carried(y.dtype) == "float32" and match_operands(editor, formula, node.inputs)
    return found if found and found[x].shape == y.shape else None


def _fuse(
    formula: Pattern, kind: str, attributes: dict[str, Any], editor: Editor, node: Node
) -> Value | None:
    if not (found := _found(editor, formula, node)):
        return None
    fields = {k: number(found[a]) if isinstance(a, Pattern) else a for k, a in attributes.items()}
    return editor.add(_operator(kind), [found[x]], found[x], **fields)


def _fuse_clip(editor: Editor, node: Node) -> Value | None:
    found = _found(editor, _CLIP, node)
    if not found or not number(found[_alpha]) <= number(found[_beta]):
        return None
    bounds = [editor.reshaped(found[bound], ()) for bound in (_alpha, _beta)]
    return editor.add(_operator("Clip"), [found[x], *bounds], found[x])


def _fuse_prelu(editor: Editor, node: Node) -> Value | None:
    if not (found := _found(editor, _PRELU, node)):
        return None
    negated: Any = known(found[_slopes])
    slopes = np.array(-negated, ndmin=len(found[x].shape))  # OpenVINO lays a vector along axis 1.
    return editor.add(_operator("PRelu"), [found[x], constant(slopes)], found[x])


def _fuse_softmax(kind: str, editor: Editor, node: Node) -> Value | None:
    found = _found(editor, _SOFTMAXES[kind], node)
    axes = found and axes_of(editor, found, _peak, _total)
    if not (found and axes and len(axes) == 1):
        return None
    return editor.add(_operator(kind), [found[x]], found[x], axis=axes[0])


def rules(opset: int) -> Iterator[tuple[str, Rule]]:
    for formula, kind, attributes in _ACTIVATIONS:
        if kind == "Gelu" or onnx.defs.has(kind, opset):
            yield formula.name, functools.partial(_fuse, formula, kind, attributes)
    for kind, formula in _SOFTMAXES.items():
        yield formula.name, functools.partial(_fuse_softmax, kind)
    yield from [(_CLIP.name, _fuse_clip), (_PRELU.name, _fuse_prelu)]
