"""Compiles a graph with only those fast paths that have proved themselves on this very device.

Rabbet cannot be tested on every card, driver and library. So before a plan first uses a fast path,
a small function runs with it and without it, and the two must agree.
"""

import importlib
import pkgutil
import warnings
from collections.abc import Callable

import optree

from rabbet.compiler.pipeline import compile_graph
from rabbet.core.context import context
from rabbet.core.graph import Graph
from rabbet.core.tensors import Tensor
from rabbet.core.trace import tracing
from rabbet.runtime import trials
from rabbet.runtime.probes import Probe, largest_error, prepare
from rabbet_kernels.common.device import Device, Use
from rabbet_kernels.common.program import NO_VARIABLES
from rabbet_kernels.cuda.device import CudaDevice
from rabbet_kernels.ir.plan import Plan, Trial

FAST_PATHS = {
    module.name: importlib.import_module(f"{trials.__name__}.{module.name}")
    for module in pkgutil.iter_modules(trials.__path__)
}


def _trials(plan: Plan) -> list[Trial]:
    steps = (each for step in plan.all_steps() for each in (*step.members, step))
    own = (step.trial for step in steps if step.trial)
    return list(dict.fromkeys(each for trial in own for each in (trial.builds_on, trial) if each))


def _traced(probe: Probe) -> tuple[Graph, list[Tensor]]:
    with context.outside_traces(), context.using(place="cpu"):
        function, inputs = prepare(probe)
        with tracing() as trace:
            arguments = [trace.placeholder(x.spec) for x in inputs]
            return trace.finish(arguments, optree.tree_leaves(function(*arguments))).graph, inputs


def _fault(trial: Trial, device: CudaDevice) -> str | None:
    """What is wrong with the fast path. All others are left out, so that none gets the blame."""
    probe = FAST_PATHS[trial.fast_path].probe(trial.case)
    graph, inputs = _traced(probe)

    def run(plan: Plan) -> list[Tensor]:
        results = device.load(plan, Use.OP).run(NO_VARIABLES, [x.array for x in inputs])
        return [Tensor.holding(x.to_host()) for x in results]

    expected = run(compile_graph(graph, 0, 0, device.without(FAST_PATHS)))
    try:
        used = {each.fast_path for each in (trial.builds_on, trial) if each}
        plan = compile_graph(graph, 0, 0, device.without(FAST_PATHS.keys() - used))
        if not _trials(plan):
            return "could not be tried"
        error = largest_error(run(plan), expected)
    except MemoryError:
        raise
    except Exception as failure:  # From NVRTC, the driver or a library, each with its own types.
        reason = str(failure).strip().partition("\n")[0]
        return f"failed ({type(failure).__name__}: {reason})"
    if error > probe.tolerance(device.card.use_tf32):
        return f"differs from the plain one by {error:.1e}"
    return None


def _passes(trial: Trial, device: CudaDevice) -> bool:
    if trial not in device.passed and (fault := _fault(trial, device)):
        device.rule_out(trial.fast_path)
        warnings.warn(
            f"On this GPU, Rabbet's fast path for {trial.fast_path} {fault}, in the case "
            f"{trial.case}. Rabbet will use the plain one, which is slower.",
            stacklevel=2,
        )
        return False
    device.passed.add(trial)
    return True


def proven(make_plans: Callable[[], list[Plan]], device: Device) -> list[Plan]:
    """The plans are made again for as long as a trial rules out one of their fast paths."""
    plans = make_plans()
    while isinstance(device, CudaDevice) and not all(
        _passes(trial, device) for plan in plans for trial in _trials(plan)
    ):
        plans = make_plans()
    return plans


def compile_proven(graph: Graph, variables: int, updates: int, device: Device) -> Plan:
    return proven(lambda: [compile_graph(graph, variables, updates, device)], device)[0]
