"""Primitives, and `bind`, the one way to apply them, eagerly and under tracing alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rabbet
from rabbet.core.context import context
from rabbet.core.tensors import TINY, Spec, Tensor
from rabbet.runtime import devices
from rabbet_kernels import reference
from rabbet_kernels.ir.memory import View

Params = Mapping[str, Any]
Gradients = Sequence[Tensor | None]
# (the output's gradient, the output, *inputs, **params) -> the gradient of one input
GradientRule = Callable[..., Tensor]

PRIMITIVES: dict[str, Primitive] = {}


@dataclass(eq=False, repr=False)
class Primitive:
    """An op with a kernel of the same name. `shape(*inputs, **params)` gives its outputs' specs.

    `gradients` has a rule for each leading input, or None where the op is flat in that input.
    An op whose gradients are best found together has `pullback` instead, called as
    `pullback(wanted, output_gradients, outputs, inputs, **params)`. An op `is_stacked` if one more
    leading axis on every input gives one more on every output, with the same params.
    """

    name: str
    shape: Callable[..., Spec | list[Spec]]
    gradients: Sequence[GradientRule | None] = ()
    pullback: Callable[..., Gradients] | None = None
    can_raise: bool = False
    is_stacked: bool = False

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *inputs: Tensor, **params: Any) -> Tensor:
        return self.bind(inputs, params)[0]

    def bind(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        declared = self.shape(*inputs, **params)
        specs = declared if isinstance(declared, list) else [declared]
        trace = context.trace
        if trace is None:
            outputs = self.evaluate(inputs, params, specs)
        else:
            outputs = trace.apply(self, inputs, params, specs)
        for tape in context.tapes:
            tape.record(self, inputs, params, outputs)
        return outputs

    def evaluate(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        gpu = devices.choose().gpu
        if gpu and not (_are_tiny([*inputs, *specs]) and all(x.device == "cpu" for x in inputs)):
            return rabbet.runtime.executors.run_eagerly(gpu, self, inputs, params, specs)
        return self._run_on_numpy(inputs, params, specs)

    def _run_on_numpy(
        self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]
    ) -> list[Tensor]:
        dtypes = [spec.dtype for spec in specs]
        arrays = reference.run(self.name, [x.array for x in inputs], params, dtypes)
        for array, spec in zip(arrays, specs):
            assert array.shape == spec.shape, f"{self} declared {spec}, but computed {array.shape}"
        return list(map(Tensor.holding, arrays))

    def fold(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        """The outputs of constant inputs, if better computed than traced, else an empty list."""
        if not _are_tiny(specs):
            return []
        try:
            return self._run_on_numpy(inputs, params, specs)
        except ValueError:
            return []  # This may be a branch that never runs. If it does, the graph raises.

    @property
    def is_differentiable(self) -> bool:
        return bool(self.pullback or self.gradients)

    def pull_back(
        self,
        wanted: Sequence[bool],
        grads: Sequence[Tensor],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        params: Params,
    ) -> Gradients:
        if self.pullback:
            return self.pullback(wanted, grads, outputs, inputs, **params)
        return [
            _sum_to(rule(grads[0], outputs[0], *inputs, **params), x)
            if rule and is_wanted
            else None
            for rule, is_wanted, x in zip(self.gradients, wanted, inputs)
        ]


def _are_tiny(values: Sequence[Tensor | Spec]) -> bool:
    return all(math.prod(value.shape) <= TINY for value in values)


def _sum_to(grad: Tensor, x: Tensor) -> Tensor:
    """Undo the broadcasting of `x`."""
    if grad.shape == x.shape:
        return grad
    sizes = (1,) * (grad.ndim - x.ndim) + x.shape
    axes = [axis for axis, size in enumerate(sizes) if size != grad.shape[axis]]
    return grad.sum(axes, keepdims=True).reshape(x.shape)


class Elementwise(Primitive):
    """Broadcasts its inputs, and fuses into loops."""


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


@dataclass(eq=False, repr=False, kw_only=True)
class Assembly(Primitive):
    """Copies each input to the part of the output that `parts(output, shapes, **params)` gives.
    Whatever those leave uncovered is 0."""

    parts: Callable[..., list[View]]


@dataclass(eq=False, repr=False, kw_only=True)
class Collective(Primitive):
    """Every rank must apply it, so no pass may fold, merge or drop it on one of them."""

    can_raise: bool = True

    def evaluate(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        if gpu := devices.choose().gpu:  # Also if it is tiny, so that all ranks take one route.
            return rabbet.runtime.executors.run_eagerly(gpu, self, inputs, params, specs)
        return self._run_on_numpy(inputs, params, specs)

    def fold(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return []


class Alias(Primitive):
    """Hands back its leading inputs. Only differentiation sees it; the compiler drops it."""

    def evaluate(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return [Tensor.holding(x.storage) for x in inputs[: len(specs)]]

    def fold(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return []  # What is differentiated must be traced, so that sub-graphs take it as an input.


@dataclass(eq=False, repr=False, kw_only=True)
class Control(Primitive):
    """Runs the sub-graphs in `params["graphs"]`, whose outputs match its own by position.

    `run(*inputs, **params)` does so eagerly. The first `params["carried"]` outputs feed a loop.
    """

    run: Callable[..., list[Tensor]]

    def evaluate(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return self.run(*inputs, **params)

    def fold(self, inputs: Sequence[Tensor], params: Params, specs: list[Spec]) -> list[Tensor]:
        return []


def same_spec(x: Tensor, *_: Tensor, **__: Any) -> Spec:
    return x.spec


identity = Alias("identity", same_spec, [lambda grad, out, x: grad])
