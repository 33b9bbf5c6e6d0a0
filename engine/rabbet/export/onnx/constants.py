"""Makes the weights constants, and does at export what depends on nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Control
from rabbet.core.spec import Value
from rabbet.export.onnx.editing import Editor, Rules, constant, known
from rabbet.export.onnx.overlay import in_trace, varies
from rabbet.export.onnx.translation import RULES as EXPORTABLE
from rabbet_kernels import reference
from rabbet_kernels.ir.dtypes import Array

_SMALL = 1 << 16  # Bytes by which folding an op may grow the file.
_FOLDABLE = frozenset(EXPORTABLE).intersection(reference.KERNELS)


def bind(graph: Graph, constants: Mapping[Value, Value]) -> Graph:
    """`graph` with constants for some of its inputs. Its branches and loops get theirs likewise."""

    def bound(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(constants.get(value, value) for value in values)

    nodes = [_bind_inside(node._replace(inputs=bound(node.inputs))) for node in graph.nodes]
    return Graph(graph.inputs, tuple(nodes), bound(graph.outputs))


def _bind_inside(node: Node) -> Node:
    if not isinstance(node.primitive, Control):
        return node
    given = node.inputs[node.primitive.selectors :]
    changing = node.params.get("carried", 0) + node.params.get("scanned", 0)
    fixed = [i for i in range(changing, len(given)) if known(given[i]) is not None]
    graphs = tuple(bind(g, {g.inputs[i]: given[i] for i in fixed}) for g in node.subgraphs)
    return node._replace(params={**node.params, "graphs": graphs})


def _run(node: Node, arrays: Sequence[Array], trace: int | None = None) -> list[Array] | None:
    if trace is None and varies([*arrays, *node.params.values()]):
        return None
    name, params = node.primitive.name, {k: in_trace(p, trace) for k, p in node.params.items()}
    try:
        return reference.run(name, arrays, params, [y.dtype for y in node.outputs])
    except ValueError:
        return None  # This may be a branch that never runs. If it does, the model fails.


def evaluate(editor: Editor, value: Value, trace: int | None = None) -> Array | None:
    """The contents of `value`, however large, if it follows from constants alone. In a given
    trace, the free sizes are constants too."""
    needed, pending = dict[int, Node](), [value]
    while pending:
        if (x := pending.pop()).constant is not None:
            continue
        if not (node := editor.producer(x, *_FOLDABLE)):
            return None
        if id(node) not in needed:
            needed[id(node)] = node
            pending += node.inputs
    arrays: dict[Value, Array] = {}
    for node in (node for node in editor.nodes if id(node) in needed):
        inputs = [arrays.get(x, in_trace(x.constant, trace)) for x in node.inputs]
        if (results := _run(node, inputs, trace)) is None:
            return None
        arrays.update(zip(node.outputs, results))
    result = arrays.get(value, in_trace(value.constant, trace))
    return None if varies(result) else result


def _fold(editor: Editor, node: Node) -> list[Value] | None:
    arrays: list[Any] = list(map(known, node.inputs))
    if any(x is None for x in arrays) or varies(tuple(y.shape for y in node.outputs)):
        return None
    if node.primitive.name == "broadcast_to" and len(node.outputs[0].shape) > 2:
        return None  # Such as a GRU's bias for each step, which is looked for later.
    freed = sum(
        a.nbytes for x, a in dict(zip(node.inputs, arrays)).items() if editor.is_read_once(x)
    )
    if sum(y.nbytes for y in node.outputs) > freed + _SMALL:
        return None
    results = _run(node, arrays)
    return None if results is None else list(map(constant, results))


RULES: Rules = [(name, _fold) for name in _FOLDABLE]
