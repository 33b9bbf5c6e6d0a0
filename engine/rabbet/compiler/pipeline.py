"""The stages from a simplified graph to a plan, in order."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from rabbet.compiler.arena import lay_out
from rabbet.compiler.bundling import bundle_launches
from rabbet.compiler.epilogues import find_epilogues
from rabbet.compiler.hoisting import hoist
from rabbet.compiler.inlining import inline_cheap_arrays
from rabbet.compiler.merging import merge_loops
from rabbet.compiler.overlap import overlap_collectives
from rabbet.compiler.passes.attention import fuse_attention
from rabbet.compiler.passes.branches import select_instead_of_branching
from rabbet.compiler.passes.caches import grow_caches
from rabbet.compiler.passes.carries import split_carries
from rabbet.compiler.passes.decomposition import decompose_for_device
from rabbet.compiler.passes.few_filters import swap_for_few_filters
from rabbet.compiler.passes.lookups import look_up_first
from rabbet.compiler.passes.moments import moments_in_one_pass
from rabbet.compiler.passes.narrow import read_narrow_weights
from rabbet.compiler.passes.padding import fold_padding
from rabbet.compiler.passes.pool_first import pool_first
from rabbet.compiler.passes.pooled_gradients import unpool_last
from rabbet.compiler.passes.read_rows import compute_read_rows
from rabbet.compiler.passes.sparse_gradients import skip_zero_gradients
from rabbet.compiler.passes.sparse_rows import update_used_rows
from rabbet.compiler.placement import drop_idle_copies, place
from rabbet.compiler.preparation import split_preparations, stable_state, worth_copying
from rabbet.compiler.recomputation import recompute_cheap_arrays
from rabbet.compiler.scheduling import schedule
from rabbet.compiler.selection import select_kernels
from rabbet.compiler.slicing import slice_batch
from rabbet.compiler.updates import update_early
from rabbet.compiler.verifier.dataflow import verify_dataflow
from rabbet.compiler.verifier.errors import VerificationError
from rabbet.compiler.verifier.graphs import verify_graph
from rabbet.compiler.verifier.structure import verify_structure
from rabbet.compiler.widening import widen_products
from rabbet.core.context import context
from rabbet.core.graph import Graph
from rabbet.core.simplify import merge_duplicates
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.plan import Plan

T = TypeVar("T", Graph, Plan)
# Gets each stage's name and result. It must look at once: placing changes a plan's buffers.
Observer = Callable[[str, Graph | Plan], None]
_OF_STEPS = verify_structure, verify_dataflow


def compile_graph(
    graph: Graph, variables: int, updates: int, device: Device, observe: Observer | None = None
) -> Plan:
    """The graph's first inputs are `variables`, and its first `updates` outputs overwrite those."""
    draft = draft_plan(graph, variables, updates, device, observe)
    return finish_plan(draft, updates, device, observe)


def compile_rewritten(graph: Graph, device: Device) -> Plan:
    """For a part of what `rewrite_graph` gave, which has no variables."""
    graph = _reporter(None)("cut", graph, verify_graph)
    return finish_plan(_scheduled(graph, 0, 0, device, None), 0, device)


def _reporter(observe: Observer | None) -> Callable[..., Any]:
    """The verifier would pin every symbol, so it sees only the plans that are made from them."""
    is_verifying = os.environ.get("RABBET_VERIFY") == "1" and context.recording is None

    def done(stage: str, result: T, *verifiers: Callable[[T], None]) -> T:
        if observe:
            observe(stage, result)
        try:
            for verify in verifiers if is_verifying else ():
                verify(result)
        except VerificationError as error:
            error.add_note(f"That is in the result of the stage '{stage}'.")
            raise
        return result

    return done


def draft_plan(
    graph: Graph, variables: int, updates: int, device: Device, observe: Observer | None = None
) -> Plan:
    """The stages that act alike at most sizes. They can run on symbols."""
    done = _reporter(observe)
    graph = done("trace", graph, verify_graph)
    graph = done("rewrite", rewrite_graph(graph, updates, device), verify_graph)
    return _scheduled(graph, variables, updates, device, observe)


def _scheduled(
    graph: Graph, variables: int, updates: int, device: Device, observe: Observer | None
) -> Plan:
    done = _reporter(observe)
    plan: Plan = done("schedule", schedule(graph, variables, updates, device), *_OF_STEPS)
    plan = done("inline", inline_cheap_arrays(plan, device), *_OF_STEPS)
    plan = done("recompute", recompute_cheap_arrays(plan, device), *_OF_STEPS)
    plan = done("merge loops", merge_loops(plan, device), *_OF_STEPS)
    plan = done("widen", widen_products(plan, updates, device), *_OF_STEPS)
    plan = done("find epilogues", find_epilogues(plan, device), *_OF_STEPS)
    return plan


def finish_plan(plan: Plan, updates: int, device: Device, observe: Observer | None = None) -> Plan:
    """The remaining stages, which use the draft up."""
    done = _reporter(observe)
    stable = stable_state(plan, updates, device)
    copyable = worth_copying(plan, stable)
    plan = done("slice", slice_batch(plan, device) if stable else plan, *_OF_STEPS)
    plan = done("select kernels", select_kernels(plan, device, copyable), *_OF_STEPS)
    plan = done("hoist", hoist(plan), *_OF_STEPS)
    plan = done(
        "prepare", split_preparations(plan, stable, copyable), *_OF_STEPS, _verify_preparations
    )
    plan = done("overlap", overlap_collectives(plan, device), *_OF_STEPS)
    plan = done("update early", update_early(plan), *_OF_STEPS)
    plan = done("place", place(plan, device), *_OF_STEPS)
    plan = done("bundle", bundle_launches(plan, device), *_OF_STEPS)
    plan = done("lay out", lay_out(plan), *_OF_STEPS)
    # The copies that go here are what shows the dataflow from one buffer to another in its place.
    plan = done("drop idle copies", drop_idle_copies(plan), verify_structure)
    return plan


def _verify_preparations(plan: Plan) -> None:
    for part in plan.preparations:
        verify_structure(part)
        verify_dataflow(part)


def rewrite_graph(graph: Graph, updates: int, device: Device) -> Graph:
    if len(graph.primitives) == len(graph.nodes) == 1 and not updates:  # No pattern is one op.
        return decompose_for_device(graph, device)
    graph = merge_duplicates(graph, by_value=True)
    graph = select_instead_of_branching(graph, device)
    graph = fuse_attention(graph, device)
    graph = fold_padding(graph)
    graph = compute_read_rows(graph)
    graph = read_narrow_weights(graph, device)
    graph = look_up_first(graph)
    graph = split_carries(graph)
    graph = grow_caches(graph, device)
    graph = moments_in_one_pass(graph, device)
    graph = pool_first(graph)
    graph = unpool_last(graph)
    graph = skip_zero_gradients(graph, device)
    graph = swap_for_few_filters(graph, device)
    graph = update_used_rows(graph, updates)
    return decompose_for_device(graph, device)


def explain(graph: Graph, variables: int, updates: int, device: Device) -> dict[str, str]:
    """The result of each stage of `compile_graph`, as text."""
    texts: dict[str, str] = {}
    compile_graph(graph, variables, updates, device, lambda stage, x: texts.update({stage: str(x)}))
    return texts
