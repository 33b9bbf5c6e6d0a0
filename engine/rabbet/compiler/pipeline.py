"""The passes from a simplified graph to a plan, in order."""

from rabbet.compiler.arena import lay_out
from rabbet.compiler.lowering import lower
from rabbet.graph import Graph
from rabbet_kernels.device import Device
from rabbet_kernels.memory import View
from rabbet_kernels.plan import Plan


def compile_graph(graph: Graph, updates: int, device: Device) -> Plan:
    """The first `updates` outputs overwrite as many inputs. The plan's arguments are the graph's
    inputs, then its other outputs."""
    inputs = [View.fresh(value.shape, value.dtype) for value in graph.inputs]
    results = [View.fresh(value.shape, value.dtype) for value in graph.outputs[updates:]]
    for view in inputs[:updates]:
        view.buffer.is_state = True
    steps = lower(graph, inputs, [*inputs[:updates], *results], device)
    arguments = tuple(view.buffer for view in (*inputs, *results))
    return Plan(steps, arguments, lay_out(steps, arguments))
