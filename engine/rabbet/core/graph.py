"""A traced function: nodes that apply primitives to values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rabbet.core.context import context
from rabbet.core.primitive import Primitive
from rabbet.core.spec import Value
from rabbet.core.tensors import Tensor


class Node(NamedTuple):
    primitive: Primitive
    inputs: tuple[Value, ...]
    params: Mapping[str, Any]
    outputs: tuple[Value, ...]
    layer: str

    def apply(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.primitive.bind(inputs, self.params)

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.params.get("graphs", ())

    @property
    def has_effect(self) -> bool:
        """Whether the node can raise, and so must run even if nothing reads its outputs."""
        return self.primitive.can_raise or any(graph.has_effect for graph in self.subgraphs)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @functools.cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    @functools.cached_property
    def primitives(self) -> frozenset[Primitive]:
        """Those that the graph applies, in its sub-graphs too."""
        nested = (graph.primitives for node in self.nodes for graph in node.subgraphs)
        return frozenset([node.primitive for node in self.nodes]).union(*nested)

    @functools.cached_property
    def _last_reader(self) -> dict[Value, Node | None]:
        readers: dict[Value, Node | None] = {x: node for node in self.nodes for x in node.inputs}
        return readers | dict.fromkeys(self.outputs)

    def replay(
        self, inputs: Sequence[Tensor], apply: Callable[[Node, list[Tensor]], Any] = Node.apply
    ) -> list[Tensor]:
        """Apply every node again: eagerly, or into whatever trace and tapes are active."""
        tensors = dict(zip(self.inputs, inputs, strict=True))

        def lookup(value: Value) -> Tensor:
            return tensors[value] if value.constant is None else Tensor.holding(value.constant)

        with context.using(layer=context.layer):
            for node in self.nodes:
                context.layer = node.layer
                results = apply(node, [lookup(x) for x in node.inputs])
                tensors.update(zip(node.outputs, results))
                for value in node.inputs:
                    if self._last_reader[value] is node:
                        tensors.pop(value, None)
        return [lookup(value) for value in self.outputs]

    def __repr__(self) -> str:
        return "\n".join(self._lines(itertools.count()))

    def _lines(self, numbers: Iterator[int]) -> Iterator[str]:
        names: dict[Value, str] = {}

        def define(values: Sequence[Value]) -> str:
            names.update({value: f"%{next(numbers)}" for value in values})
            return ", ".join(f"{names[value]}: {_describe(value)}" for value in values)

        def use(value: Value) -> str:
            if value.constant is None:
                return names[value]
            return f"<constant {_describe(value)}>" if value.shape else str(value.constant)

        yield f"graph({define(self.inputs)}):"
        for node in self.nodes:
            arguments = [use(value) for value in node.inputs]
            arguments += [f"{key}={p!r}" for key, p in node.params.items() if key != "graphs"]
            comment = f"  # {node.layer!r}" if node.layer else ""
            yield f"    {define(node.outputs)} = {node.primitive}({', '.join(arguments)}){comment}"
            for graph in node.subgraphs:
                yield from (f"        {line}" for line in graph._lines(numbers))
        yield f"    return {', '.join(map(use, self.outputs))}"


def _describe(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"
