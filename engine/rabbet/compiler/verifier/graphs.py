"""Checks that a graph defines values before it uses them, with the specs that their ops declare."""

from collections.abc import Sequence

from rabbet.compiler.verifier.errors import VerificationError
from rabbet.core.graph import Graph, Node
from rabbet.core.primitive import Control
from rabbet.core.spec import Spec, Value
from rabbet.core.trace import Trace


def _specs(values: Sequence[Value]) -> list[Spec]:
    return [Spec(value.shape, value.dtype) for value in values]


def _require_equal(what: str, found: Sequence[Spec], expected: Sequence[Spec]) -> None:
    if found != expected:
        raise VerificationError(f"{what} are {found}, but should be {expected}.")


def verify_graph(graph: Graph) -> None:
    defined: set[Value] = set()
    stand_ins = Trace(is_replayed=False)

    def define(values: Sequence[Value], by: object) -> None:
        for value in values:
            if value in defined or value.constant is not None:
                raise VerificationError(f"{by} defines a value that is defined already.")
            defined.add(value)

    def use(values: Sequence[Value], by: object) -> None:
        for value in values:
            if value.constant is None and value not in defined:
                raise VerificationError(f"{by} uses a value before it is defined.")
            if value.constant is not None:
                held = stand_ins.tensor_for(value).spec
                _require_equal(f"The contents of a constant of {by}", [held], _specs([value]))

    define(graph.inputs, "The graph")
    for node in graph.nodes:
        use(node.inputs, node.primitive)
        try:
            declared = node.primitive.shape(*map(stand_ins.tensor_for, node.inputs), **node.params)
        except (TypeError, ValueError) as error:
            raise VerificationError(f"{node.primitive} refuses its inputs: {error}") from error
        specs = declared if isinstance(declared, list) else [declared]
        _require_equal(f"The outputs of {node.primitive}", _specs(node.outputs), specs)
        if isinstance(node.primitive, Control):
            _verify_subgraphs(node, node.primitive)
        define(node.outputs, node.primitive)
    use(graph.outputs, "The graph")


def _verify_subgraphs(node: Node, control: Control) -> None:
    """A scan's body sees one item of each sequence and of each stacked output."""
    carried, length = node.params.get("carried", 0), node.params.get("length")
    scanned = range(carried, carried + node.params.get("scanned", 0))
    stacked = range(0) if length is None else range(carried, len(node.outputs))

    def from_outside(values: Sequence[Value], items: range) -> list[Spec]:
        return [
            Spec((length, *x.shape) if length is not None and i in items else x.shape, x.dtype)
            for i, x in enumerate(values)
        ]

    for graph in node.subgraphs:
        verify_graph(graph)
        given, where = _specs(node.inputs[control.selectors :]), f"a sub-graph of {control}"
        _require_equal(f"The inputs of {where}", from_outside(graph.inputs, scanned), given)
        made = from_outside(graph.outputs, stacked)
        _require_equal(f"The outputs of {where}", made, _specs(node.outputs))
