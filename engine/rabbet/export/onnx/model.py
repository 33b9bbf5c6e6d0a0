"""From a function to a whole ONNX model."""

import itertools
from collections.abc import Callable, Sequence

import onnx
from onnx import helper

from rabbet.compiler.passes.decomposition import decompose
from rabbet.core.context import context
from rabbet.export.assignments import without_assignments
from rabbet.export.onnx.axis_names import distinct, name_axes
from rabbet.export.onnx.overlay import overlay
from rabbet.export.onnx.pipeline import prepare
from rabbet.export.onnx.sampling import Exported, Input, sample
from rabbet.export.onnx.storage import Model
from rabbet.export.onnx.translation import RULES, translate
from rabbet.export.onnx.writer import Term, Writer, describe

DEFAULT_OPSET, _LOWEST_OPSET = 19, 16


def build_model(
    function: Exported,
    inputs: Sequence[Input],
    name_outputs: Callable[[], Sequence[str]],
    opset: int = DEFAULT_OPSET,
) -> Model:
    """The variables that `function` reads become constants. A size of None stays free."""
    if opset not in range(_LOWEST_OPSET, (latest := onnx.defs.onnx_opset_version()) + 1):
        raise ValueError(f"opset_version must be from {_LOWEST_OPSET} to {latest}, not {opset!r}.")
    traces = sample(function, inputs)
    graphs = [without_assignments(trace, "ONNX") for trace in traces]
    with context.using(has_free_sizes=any(None in x.shape for x in inputs)):
        graphs = [decompose(graph, lambda node: node.primitive.name in RULES) for graph in graphs]
    traced = overlay(graphs)
    graph = prepare(traced, [cell.read_stored().array for cell in traces[0].cells], opset)
    names = distinct([*(x.name for x in inputs), *name_outputs()])
    w = Writer.for_model(opset, names)

    given = [Term(name, x.dtype, x.shape) for name, x in zip(names, graph.inputs)]
    results = translate(w, graph, list(map(w.define, graph.inputs, given)))
    outputs = [
        w.output(w.cast(term, value.dtype), name)
        for name, value, term in zip(names[len(given) :], graph.outputs, results)
    ]
    labels = name_axes(traced, given, outputs)
    ends = [[describe(term, labels) for term in terms] for terms in (given, outputs)]
    standard, functions = helper.make_opsetid("", opset), w.model.functions.values()
    bare = helper.make_model(
        helper.make_graph(w.nodes, "model", ends[0], ends[1]),
        opset_imports=[standard, *(helper.make_opsetid(f.domain, 1) for f in functions)],
        ir_version=helper.find_min_ir_version_for([standard]),
        functions=functions,
        producer_name="rabbet",
    )
    stored = itertools.chain.from_iterable(w.model.constants.values())
    return Model(bare, {x.name: x.constant for x in stored if x.name in w.model.used_names})
