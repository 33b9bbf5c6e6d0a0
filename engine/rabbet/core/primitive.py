"""Primitives, and `bind`, the one way to apply them, eagerly and under tracing alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from rabbet.core.context import context
from rabbet.core.deferral import defer
from rabbet.core.dtypes import INEXACT
from rabbet.core.spec import Spec
from rabbet.core.symbols import derive
from rabbet.core.tensors import Tensor
from rabbet_kernels import reference
from rabbet_kernels.common.program import Storage
from rabbet_kernels.ir.memory import View

Params = Mapping[str, Any]
Gradients = Sequence[Tensor | None]
# (the output's gradient, the output, *inputs, **params) -> the gradient of one input
GradientRule = Callable[..., Tensor]

PRIMITIVES: dict[str, Primitive] = {}
# Results this small stay on the host, and under tracing are computed at once if they can be. That
# keeps arithmetic on shapes cheap and concrete, without baking large arrays into a graph.
TINY = 16
_run_on_symbols = functools.partial(derive, reference.run)


class Evaluator(Protocol):
    """Does eager work on the chosen device. The runtime has the one that is installed."""

    def apply(
        self, primitive: Primitive, inputs: Sequence[Tensor], params: Params, specs: list[Spec]
    ) -> list[Tensor]: ...

    def adopt(self, foreign: Any) -> Storage:
        """A copy of another library's array, on the GPU that holds it."""


class Batch(NamedTuple):
    """A primitive under `vectorized_map`. Its `mapped` inputs have a new first axis of `size`."""

    primitive: Primitive
    inputs: Sequence[Tensor]
    params: Params
    mapped: Sequence[bool]
    size: int

    def bind(self, inputs: Sequence[Tensor], **changed: Any) -> Sequence[Tensor]:
        return self.primitive.bind(inputs, {**self.params, **changed})


@dataclass(eq=False, repr=False)
class Primitive:
    """An op with a kernel of the same name. `shape(*inputs, **params)` gives its outputs' specs.

    `gradients` has a rule for each leading input, or None where the op is flat in that input.
    An op whose gradients are best found together has `pullback` instead, called as
    `pullback(wanted, output_gradients, outputs, inputs, **params)`. An output that no gradient has
    reached gives it zeros, or None if it `takes_missing`.

    `batching` gives the outputs of a `Batch`, all mapped, or None if it cannot. An op needs none if
    it `is_stacked`: one more leading axis on every input gives one more on every output.

    `decompose(*inputs, **params)` defines a fused op in other ops. It stands in for whatever the
    op lacks: a kernel on some device, a NumPy kernel, a gradient, `batching` or an ONNX rule.

    For profiles, `flops(output, *inputs, **params)` counts the arithmetic, and
    `moved(output, *inputs)` picks the operand that is all the op moves, if it leaves most of
    another untouched. Both take views.
    """

    name: str
    shape: Callable[..., Spec | list[Spec]]
    gradients: Sequence[GradientRule | None] = ()
    pullback: Callable[..., Gradients] | None = None
    takes_missing: bool = False
    can_raise: bool = False
    is_stacked: bool = False
    batching: Callable[[Batch], Sequence[Tensor] | None] | None = None
    decompose: Callable[..., Tensor | Sequence[Tensor]] | None = None
    flops: Callable[..., int] | None = None
    moved: Callable[..., View] | None = None
    evaluator: ClassVar[Evaluator]

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *inputs: Tensor, **params: Any) -> Tensor:
        return self.bind(inputs, params)[0]

    def bind(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        declared = self.shape(*inputs, **params)
        specs = declared if isinstance(declared, list) else [declared]
        if self.decompose and self._lacks_gradient(inputs, specs):
            return self.decomposed(inputs, params)
        trace = context.trace
        if trace is None:
            outputs = self.evaluate(inputs, params, specs)
        else:
            outputs = trace.apply(self, inputs, params, specs)
        for tape in context.tapes:
            tape.record(self, inputs, params, outputs)
        return outputs

    def decomposed(self, inputs: Sequence[Tensor], params: Params) -> list[Tensor]:
        """The outputs, by way of `decompose`."""
        assert self.decompose is not None
        outputs = self.decompose(*inputs, **params)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def _lacks_gradient(self, inputs: Sequence[Tensor], specs: list[Spec]) -> bool:
        """Whether a tape would need a gradient rule that the op does not have."""
        if self.is_differentiable or not any(spec.dtype in INEXACT for spec in specs):
            return False
        return any(tape.follows(x) for tape in context.tapes for x in inputs)

    def evaluate(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return self.evaluator.apply(self, inputs, params, specs)

    def run_on_numpy(
        self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]
    ) -> list[Tensor]:
        if self.decompose and self.name not in reference.KERNELS:
            with context.outside_traces(), context.using(place="cpu"):
                return [Tensor.holding(y.array) for y in self.decomposed(inputs, params)]
        arrays, dtypes, outputs = [], [], []  # Comprehensions would cost a small op more.
        for x in inputs:
            arrays.append(x.array)
        for spec in specs:
            dtypes.append(spec.dtype)
        run = reference.run if context.recording is None else _run_on_symbols
        for array, spec in zip(run(self.name, arrays, params, dtypes), specs):
            assert array.shape == spec.shape, f"{self} declared {spec}, but computed {array.shape}"
            outputs.append(Tensor.holding(array))
        return outputs

    def fold(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        """The outputs of constant inputs, if better computed than traced, else an empty list."""
        if not are_tiny(specs):
            return []
        try:
            return self.run_on_numpy(inputs, params, specs)
        except ValueError:
            return []  # This may be a branch that never runs. If it does, the graph raises.

    @property
    def is_differentiable(self) -> bool:
        return bool(self.pullback or self.gradients)

    def pull_back(
        self,
        wanted: Sequence[bool],
        grads: Gradients,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        params: Params,
    ) -> Gradients:
        if self.pullback:
            return self.pullback(wanted, grads, outputs, inputs, **params)
        return [
            sum_to(rule(grads[0], outputs[0], *inputs, **params), x) if rule and is_wanted else None
            for rule, is_wanted, x in zip(self.gradients, wanted, inputs)
        ]


def are_tiny(values: Sequence[Tensor | Spec]) -> bool:
    return all(math.prod(value.shape) <= TINY for value in values)


def sum_to(grad: Tensor, x: Tensor) -> Tensor:
    """Undo the broadcasting of `x`."""
    if grad.shape == x.shape:
        return grad
    sizes = (1,) * (grad.ndim - x.ndim) + x.shape
    axes = [axis for axis, size in enumerate(sizes) if size != grad.shape[axis]]
    return grad.sum(axes, keepdims=True).reshape(x.shape)


@dataclass(eq=False, repr=False, kw_only=True)
class Elementwise(Primitive):
    """Broadcasts its inputs, and fuses into loops."""

    is_cheap: bool = False  # Computing it again in a second loop costs less than storing it.
    is_monotonic: bool = False  # A larger first input never gives a smaller output.
    keeps_zero: bool = False  # A first input of 0 gives 0, if the others are finite and not 0.


@dataclass(eq=False, repr=False, kw_only=True)
class Reduction(Primitive):
    """Combines along `axes` with the element-wise op `reducer`, and keeps them at size 1."""

    reducer: str


@dataclass(eq=False, repr=False, kw_only=True)
class Movement(Primitive):
    """Compiles to no work: `view(input, **params)` gives the outputs as views of the input's
    memory, or None if that must be made contiguous first."""

    view: Callable[..., View | list[View] | None]

    def bind(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        outputs = Primitive.bind(self, inputs, params)
        if inputs[0].uncast is not None and "dtype" not in params:
            for y, uncast in zip(outputs, self.bind([inputs[0].uncast], params)):
                y.uncast = uncast
        return outputs

    def evaluate(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        if inputs[0].deferred is None:
            return self.evaluator.apply(self, inputs, params, specs)
        make = functools.partial(self.evaluator.apply, self, inputs, params, specs)
        return defer(specs, make, inputs[0])


@dataclass(eq=False, repr=False, kw_only=True)
class Assembly(Primitive):
    """Copies each input to the part of the output that `parts(output, shapes, **params)` gives.
    Whatever those leave uncovered is 0."""

    parts: Callable[..., list[View]]


@dataclass(eq=False, repr=False, kw_only=True)
class Collective(Primitive):
    """Every rank must apply it, so no pass may fold, merge or drop it on one of them."""

    can_raise: bool = True

    def fold(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return []


class Internal(Primitive):
    """The compiler applies it after all transforms, or the runtime puts it on a tape."""

    def __post_init__(self) -> None:
        """It stays out of `PRIMITIVES`, since no transform, export or eager run meets it."""


class Alias(Primitive):
    """Hands back its leading inputs. Only differentiation sees it; the compiler drops it."""

    def evaluate(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return [x.twin() for x in inputs[: len(specs)]]

    def fold(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return []  # What is differentiated must be traced, so that sub-graphs take it as an input.


@dataclass(eq=False, repr=False, kw_only=True)
class Control(Primitive):
    """Runs the sub-graphs in `params["graphs"]`, whose outputs match its own by position.

    `run(*inputs, **params)` does so eagerly. The first `params["carried"]` outputs feed a loop.
    """

    run: Callable[..., list[Tensor]]
    selectors: int = 0  # Its leading inputs that only choose a sub-graph, which does not get them.
    own_carries: int = 0  # Its leading carries that run the loop, and so stay even if unread.

    def evaluate(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return self.run(*inputs, **params)

    def fold(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return []


def same_spec(x: Tensor, *_: Tensor, **__: Any) -> Spec:
    return x.spec


identity = Alias("identity", same_spec, [lambda grad, out, x: grad])
