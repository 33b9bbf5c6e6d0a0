"""Gradients of functions, and gradients written by hand."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optree

from rabbet.core.context import context
from rabbet.core.dtypes import INEXACT
from rabbet.core.errors import shape_error
from rabbet.core.graph import Graph
from rabbet.core.primitive import Alias, Gradients, identity, same_spec
from rabbet.core.spec import Spec
from rabbet.core.state import snapshot
from rabbet.core.tensors import Tensor
from rabbet.core.trace import tracing
from rabbet.ops.creation import ones_like, tensor, zeros_like
from rabbet.ops.variable import is_variable, reading_variables
from rabbet.transforms.lost_gradients import WatchfulTape, warn_of_unused_arguments
from rabbet.transforms.tape import is_tracked, recording

Pullback = Callable[..., Gradients]

_stop_gradient = Alias("stop_gradient", same_spec)


def stop_gradient(x: Any) -> Tensor:
    """`x`, treated as a constant by differentiation."""
    x = tensor(x)
    varies = x.is_traced or is_tracked(x) or (context.trace is not None and context.trace.varies(x))
    return _stop_gradient(x) if varies else x


@snapshot()
def differentiate(
    function: Callable[[], tuple[Any, Any]], sources: Sequence[Any]
) -> tuple[Tensor, Any, list[Tensor]]:
    """Run a function that returns a scalar and anything else. Return both, and the gradients."""
    tensors = [x.__rabbet_variable__() if is_variable(x) else x for x in sources]
    for source in tensors:
        if source.dtype not in INEXACT:
            raise TypeError(f"grad: only floats have gradients, but an argument is {source.spec}.")
    tape = WatchfulTape(tensors)
    with reading_variables() as read, context.using(tapes=(*context.tapes, tape)):
        value, auxiliary = function()
        value = tensor(value)
    if value.shape:
        problem = f"the function must return a scalar, but returned shape {value.shape}."
        raise shape_error("grad", f"{problem} Sum or average it first.")
    may_skip_weights = bool(read) and all(map(is_variable, sources))
    if sources and not (tape.was_used or tape.follows(value) or may_skip_weights):
        warn_of_unused_arguments()
    return value, auxiliary, tape.checked_gradients(value, ones_like(value))


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `(value, gradients)`, or `((value, aux), gradients)`.

    The arguments at `argnums` may be nests of tensors and variables, and their gradients have the
    same nesting. A variable's gradient covers every read of it, through a closure too.
    """

    @functools.wraps(function)
    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = [argnums] if isinstance(argnums, int) else list(argnums)
        if len({i % len(args) for i in positions if -len(args) <= i < len(args)}) < len(positions):
            raise ValueError(
                f"grad: argnums {argnums} must name different ones of the {len(args)} arguments."
            )
        chosen: Any = [args[i] for i in positions]
        leaves, structure = optree.tree_flatten(chosen)
        leaves = [x if is_variable(x) else identity(tensor(x)) for x in leaves]
        arguments = list(args)
        for i, argument in zip(positions, structure.unflatten(leaves)):
            arguments[i] = argument

        def run() -> tuple[Any, Any]:
            result = function(*arguments, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("grad: with has_aux, the function must return (value, aux).")
            return tuple(result) if has_aux else (result, None)

        value, auxiliary, flat = differentiate(run, leaves)
        grads: Any = structure.unflatten(flat)
        return (
            (value, auxiliary) if has_aux else value,
            grads[0] if isinstance(argnums, int) else tuple(grads),
        )

    return evaluate


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, but returns `gradients`, or `(gradients, aux)`."""
    evaluate = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradients(*args: Any, **kwargs: Any) -> Any:
        result, grads = evaluate(*args, **kwargs)
        return (grads, result[1]) if has_aux else grads

    return gradients


def pull_back_through(
    function: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    wanted: Sequence[bool],
    grads: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> list[Tensor]:
    """Run `function` again under a tape, and return the gradients of the wanted inputs."""
    inputs = [identity(x) if is_wanted else x for x, is_wanted in zip(inputs, wanted)]
    sources = [x for x, is_wanted in zip(inputs, wanted) if is_wanted]
    with recording(sources) as tape:
        outputs = function(inputs)
    return tape.gradients(zip(outputs, grads), sources)


def push_forward(
    function: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    tangents: Sequence[Tensor],
) -> list[Tensor]:
    """How the outputs move as the inputs move along `tangents`.

    A pullback is linear in what it is given, so its own pullback is this forward derivative.
    """
    inputs = [identity(x) for x in inputs]
    with recording(inputs) as tape:
        outputs = function(inputs)
    upstream = [identity(zeros_like(y)) for y in outputs]
    with recording(y for y in upstream if y.dtype in INEXACT) as transposed:
        grads = tape.gradients(zip(outputs, upstream), inputs)
    return transposed.gradients(zip(grads, tangents), upstream)


def spread(wanted: Sequence[bool], grads: Sequence[Tensor]) -> Gradients:
    """`grads` at the wanted positions, and None at the others."""
    remaining = iter(grads)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _custom_shape(*inputs: Tensor, counts: tuple[int, int], rule: Pullback) -> list[Spec]:
    return [x.spec for x in inputs[: counts[0]]]


def _custom_pullback(
    wanted: Sequence[bool],
    grads: Sequence[Tensor],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    *,
    counts: tuple[int, int],
    rule: Pullback,
) -> Gradients:
    return [*[None] * counts[0], *rule(*grads, *inputs[sum(counts) :])]


# Its inputs are the results, the arguments that they depend on, and what else the rule reads.
custom_primitive = Alias("custom_gradient", _custom_shape, pullback=_custom_pullback)


def _replay_rule(graph: Graph, wanted: Sequence[bool], *inputs: Tensor) -> Gradients:
    return spread(wanted, graph.replay(inputs))


def with_gradient(
    results: Sequence[Tensor], arguments: Sequence[Tensor], rule: Pullback
) -> Sequence[Tensor]:
    """`results`, differentiated by `rule(*result_gradients)`, which returns one per argument.

    Higher derivatives come from differentiating the rule, through the tensors it closes over.
    """
    residuals: list[Tensor] = []
    if context.is_replayed:
        # A replay makes new tensors, which the closure would not see.
        with tracing() as trace:
            upstream = [trace.placeholder(x.spec) for x in results]
            found = rule(*upstream)
        grads = [x for x in found if x is not None]
        captured = trace.capture(grads)
        graph = trace.graph([*upstream, *captured, *trace.initial.values()], grads)
        residuals = [*captured, *(cell.read() for cell in trace.initial)]
        rule = functools.partial(_replay_rule, graph, [x is not None for x in found])
    elif not context.tapes:
        return results
    params = {"counts": (len(results), len(arguments)), "rule": rule}
    return custom_primitive.bind([*results, *arguments, *residuals], params)
