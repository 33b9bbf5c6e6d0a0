"""From a function to a C file and its header."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from rabbet.compiler.pipeline import compile_graph
from rabbet.core.context import context
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.core.trace import tracing
from rabbet.export.assignments import without_assignments
from rabbet.export.c.calls import Calls, refuse_host_calls
from rabbet.export.c.folding import fold_scales
from rabbet.export.c.interface import Interface, Port, check_types
from rabbet.export.c.variants import TARGETS, Variant, condition, state_values
from rabbet_kernels.cpu.device import CpuDevice

_NOTICE = (
    "/* A model that Rabbet has exported. Its kernels are Rabbet's, under the Apache License 2.0.\n"
    "   It builds with GCC or Clang: cc -O2 -march=native -c, and links with -lm. */"
)


def to_c(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Port],
    name_outputs: Callable[[], Iterable[str]],
    stem: str,
) -> dict[str, Iterable[bytes]]:
    """The pieces of `stem`.c and `stem`.h. The variables that `function` reads become constants."""
    check_types("input", inputs)
    with context.outside_traces(), tracing(is_replayed=False) as trace:
        arguments = [trace.placeholder(Spec(x.shape, x.dtype)) for x in inputs]
        results = function(*arguments)
    traced = trace.finish(arguments, results)
    graph = without_assignments(traced, "C")
    outputs = [Port(name, y.shape, y.dtype) for name, y in zip(name_outputs(), graph.outputs)]
    check_types("output", outputs)

    graph, weights = fold_scales(graph, [cell.read_stored().array for cell in traced.cells])
    calls, functions, arena_bytes = Calls(), list[str](), 0
    for target in TARGETS:
        with context.outside_traces():
            plan = compile_graph(graph, len(weights), 0, CpuDevice(target=target))
        refuse_host_calls(plan)
        variant = Variant(target, plan)
        function_lines = calls.function(variant, state_values(variant, weights))
        calls.weights.check_size(target)
        functions += f"#if {condition([target])}", *function_lines, "#endif"
        arena_bytes = max(arena_bytes, plan.arena.nbytes)

    interface = Interface(stem, inputs, outputs, arena_bytes)
    before = "\n".join([_NOTICE, *calls.kernels.lines(), ""])
    after = "\n".join([*functions, interface.definitions()])
    source = itertools.chain([before.encode()], calls.weights.definitions(), [after.encode()])
    return {f"{stem}.c": source, f"{stem}.h": [interface.header(calls.failures).encode()]}
