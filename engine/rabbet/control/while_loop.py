"""`while_loop`. Its node carries a flag first, which each turn recomputes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.autodiff import pull_back_through, spread
from rabbet.context import context
from rabbet.control.branches import cond
from rabbet.control.scan import scan_flat
from rabbet.control.staging import Layout, Tensors, as_one_op, as_scalar, trace_body
from rabbet.errors import locate
from rabbet.graph import Graph
from rabbet.ops.creation import tensor
from rabbet.primitive import Control, Gradients
from rabbet.tensors import Spec, Tensor


def _while_shape(*inputs: Tensor, carried: int, **_: Any) -> list[Spec]:
    return [x.spec for x in inputs[:carried]]


def _run_while(*inputs: Tensor, graphs: Sequence[Graph], carried: int, **_: Any) -> list[Tensor]:
    carry = list(inputs[:carried])
    while carry[0]:
        carry = graphs[0].replay([*carry, *inputs[carried:]])
    return carry


def _as_scan(graph: Graph, carried: int, bound: int, inputs: Tensors) -> Tensors:
    """The same loop as `bound` turns, of which the last ones do nothing."""

    def turn(carry: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        return cond(carry[0], graph.replay, lambda _: carry, [*carry, *inputs[carried:]]), []

    return scan_flat(turn, inputs[:carried], [], bound, reverse=False)[0]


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
    if bound is None:
        raise TypeError(
            f"{locate('while_loop')}: its gradient needs memory for every turn, so give it "
            "`maximum_iterations` as a Python integer."
        )
    bounded = functools.partial(_as_scan, graphs[0], carried, bound)
    return spread(wanted, pull_back_through(bounded, wanted, grads, inputs))


_while = Control("while_loop", _while_shape, pullback=_while_pullback, run=as_one_op(_run_while))


def while_loop(
    condition: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    *,
    maximum_iterations: Any = None,
) -> Any:
    """Run `carry = body(carry)` while `condition(carry)` holds, and return the last carry.

    The carry may be a nest, and must keep its shapes and dtypes. Under `jit`, the loop has a
    gradient only if `maximum_iterations` is known at trace time.
    """
    state = Layout(init)
    limit = None if maximum_iterations is None else tensor(maximum_iterations)

    def with_flag(turns: Tensor, carry: Tensors) -> list[Tensor]:
        goes_on = as_scalar("while_loop", condition(state.build(carry)), "bool")
        if limit is not None:
            goes_on = goes_on & (turns < limit)
        return [goes_on.astype("int32"), turns, *carry]

    def turn(carry: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        new = state.match(body(state.build(carry[2:])), "while_loop", "the carries")
        return with_flag(carry[1] + 1, new), []

    carry: Tensors = with_flag(tensor(0), state.tensors)
    if context.trace is None:
        while carry[0]:
            carry, _ = turn(carry, [])
    else:
        traced = trace_body(turn, carry, [])
        bound = None if limit is None or limit.is_traced else max(int(limit), 0)
        params = {"graphs": (traced.graph,), "carried": len(traced.carry), "bound": bound}
        carry, _ = traced.finish(_while.bind([*traced.carry, *traced.fixed], params))
    return state.build(carry[2:])
