"""`while_loop`. Its node carries a flag, which the body recomputes, and a count of iterations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.core.context import context
from rabbet.core.graph import Graph
from rabbet.core.primitive import Control, Gradients
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import tensor
from rabbet.transforms.autodiff import pull_back_through, spread
from rabbet.transforms.control.branches import cond
from rabbet.transforms.control.scan import scan_flat
from rabbet.transforms.control.staging import Nesting, Tensors, as_one_op, as_scalar, trace_body
from rabbet.transforms.control.while_gradient import pull_back_from_checkpoints

# The gradient of a loop with a bound up to this keeps every iteration, and recomputes none.
_FEW_ITERATIONS = 128


def _while_shape(*inputs: Tensor, carried: int, **_: Any) -> list[Spec]:
    return [x.spec for x in inputs[:carried]]


def _loop_eagerly(graph: Graph, carried: int, inputs: Tensors) -> Tensors:
    carry = inputs[:carried]
    while carry[0]:
        carry = graph.replay([*carry, *inputs[carried:]])
    return carry


def _run_while(*inputs: Tensor, graphs: Sequence[Graph], carried: int, **_: Any) -> Tensors:
    return _loop_eagerly(graphs[0], carried, inputs)


def _as_scan(graph: Graph, carried: int, bound: int, inputs: Tensors) -> Tensors:
    """The same loop as `bound` iterations, of which the last ones do nothing."""

    def iterate(carry: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        return cond(carry[0], graph.replay, lambda _: carry, [*carry, *inputs[carried:]]), []

    return scan_flat(iterate, inputs[:carried], [], bound, reverse=False)[0]


def _while_pullback(
    wanted: Sequence[bool],
    grads: Tensors,
    outputs: Tensors,
    inputs: Tensors,
    *,
    graphs: Sequence[Graph],
    carried: int,
    bound: int | None,
) -> Gradients:
    if context.trace is None:
        run = functools.partial(_loop_eagerly, graphs[0], carried)
    elif bound is not None:
        run = functools.partial(_as_scan, graphs[0], carried, bound)
    else:
        return pull_back_from_checkpoints(graphs[0], wanted, grads, outputs, inputs, while_loop)
    return spread(wanted, pull_back_through(run, wanted, grads, inputs))


while_primitive = Control(
    "while_loop", _while_shape, pullback=_while_pullback, run=as_one_op(_run_while), own_carries=2
)


def while_loop(
    condition: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    *,
    maximum_iterations: Any = None,
) -> Any:
    """Run `carry = body(carry)` while `condition(carry)` holds, and return the last carry.

    The carry may be a nest, and must keep its shapes. A Python number in it takes the dtype that
    `body` gives it, and a tensor's may only widen.
    """
    state = Nesting(init)
    limit = None if maximum_iterations is None else tensor(maximum_iterations)

    def with_flag(iterations: Tensor, carry: Tensors) -> list[Tensor]:
        goes_on = as_scalar("while_loop", condition(state.build(carry)), "bool")
        if limit is not None:
            goes_on = goes_on & (iterations < limit)
        return [goes_on.astype("int32"), iterations, *carry]

    def iterate(carry: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        new = state.next_carry(carry[2:], body(state.build(carry[2:])), "while_loop")
        return with_flag(carry[1] + 1, new), []

    carry: Tensors = with_flag(tensor(0), state.tensors)
    if context.trace is None:
        while carry[0]:
            carry, _ = iterate(carry, [])
    else:
        traced = trace_body(iterate, carry, []).without_idle_carries()
        iterations = math.inf if limit is None or limit.is_traced else float(limit)
        bound = math.ceil(max(iterations, 0)) if iterations <= _FEW_ITERATIONS else None
        params = {"graphs": (traced.graph,), "carried": len(traced.carry), "bound": bound}
        carry, _ = traced.finish(while_primitive.bind([*traced.carry, *traced.fixed], params))
    return state.build(carry[2:])
