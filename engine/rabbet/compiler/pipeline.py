"""The passes from a simplified graph to a plan, in order."""

from rabbet.compiler.arena import lay_out
from rabbet.compiler.lowering import lower
from rabbet.compiler.passes.carries import split_carries
from rabbet.compiler.passes.pool_first import pool_first
from rabbet.compiler.passes.sparse_rows import update_used_rows
from rabbet.compiler.placement import without_idle_copies
from rabbet.core.graph import Graph
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Plan


def compile_graph(graph: Graph, variables: int, updates: int, device: Device) -> Plan:
    """The graph's first inputs are `variables`, and its first `updates` outputs overwrite those."""
    graph = update_used_rows(pool_first(split_carries(graph)), updates)
    given = [View.fresh(value.shape, value.dtype) for value in graph.inputs]
    results = [View.fresh(value.shape, value.dtype) for value in graph.outputs[updates:]]
    for view in given[:updates]:
        view.buffer.is_state = True
    steps = lower(graph, given, [*given[:updates], *results], device)
    arena = lay_out(steps, {view.buffer for view in (*given, *results)})
    return Plan(without_idle_copies(steps), given[:variables], given[variables:], results, arena)
