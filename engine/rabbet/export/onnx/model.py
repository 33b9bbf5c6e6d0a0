"""From a function to a whole ONNX model."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx import helper

from rabbet.compiler.passes.decomposition import decompose
from rabbet.core.context import context
from rabbet.core.graph import Graph
from rabbet.export.onnx.overlay import Varying, overlay
from rabbet.export.onnx.sampling import Exported, Input, sample
from rabbet.export.onnx.translation import RULES, translate
from rabbet.export.onnx.writer import Term, Writer, describe

DEFAULT_OPSET, _LOWEST_OPSET = 19, 16


def _refuse_assignments(w: Writer, graph: Graph, written: int) -> None:
    assigned = {new for old, new in zip(graph.inputs, graph.outputs[:written]) if new is not old}
    if assigned:
        layers = (node.layer for node in graph.nodes if not assigned.isdisjoint(node.outputs))
        w.op_name = "assign"
        with context.using(layer=next(layers, "")):
            raise w.refusal("a model there keeps no state from one call to the next")


def _distinct(names: Sequence[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        while name in found:
            name += "_"
        found.append(name)
    return found


def to_onnx(
    function: Exported,
    inputs: Sequence[Input],
    name_outputs: Callable[[], Sequence[str]],
    opset: int = DEFAULT_OPSET,
) -> onnx.ModelProto:
    """The variables that `function` reads become constants. A size of None stays free."""
    if opset not in range(_LOWEST_OPSET, (latest := onnx.defs.onnx_opset_version()) + 1):
        raise ValueError(f"opset_version must be from {_LOWEST_OPSET} to {latest}, not {opset!r}.")
    traces = sample(function, inputs)
    with context.using(has_free_sizes=any(None in x.shape for x in inputs)):
        graphs = [decompose(t.graph, lambda node: node.primitive.name in RULES) for t in traces]
    graph, (_, cells, written) = overlay(graphs), traces[0]
    names = _distinct([*(x.name for x in inputs), *name_outputs()])
    w = Writer.for_model(opset, names)

    arguments = graph.inputs[len(cells) :]
    given = [Term(name, x.dtype, x.shape) for name, x in zip(names, arguments)]
    stored = [w.store(cell.read_stored().array, cell.spec.dtype) for cell in cells]
    results = translate(w, graph, list(map(w.define, graph.inputs, [*stored, *given])))
    _refuse_assignments(w, graph, written)
    outputs = []
    for name, value, term in zip(names[len(inputs) :], graph.outputs[written:], results[written:]):
        w.op("Identity", w.cast(term, value.dtype))
        w.nodes[-1].output[0] = name
        outputs.append(Term(name, value.dtype, value.shape))

    labels: dict[Any, str] = {}
    for term in given:
        for axis, size in enumerate(term.shape):
            if isinstance(size, Varying):
                labels.setdefault(size, f"{term.name}_{axis}" if axis else "batch")
    ends = [[describe(term, labels) for term in terms] for terms in (given, outputs)]
    constants = [x for x in w.model.initializers if x.name in w.model.used_names]
    return helper.make_model_gen_version(
        helper.make_graph(w.nodes, "model", ends[0], ends[1], constants),
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="rabbet",
    )
