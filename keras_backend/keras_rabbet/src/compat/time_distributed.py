"""Traces a long `TimeDistributed` as one loop, where Keras would trace each step anew."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras.src.backend.common.stateless_scope import get_stateless_scope

import rabbet
from keras_rabbet.src.ops.core import map as map_steps
from keras_rabbet.src.ops.stateless import lifted_scope
from rabbet import Tensor
from rabbet.core.context import context
from rabbet.core.state import transaction

# So many are left to Keras. An export tries free lengths that all lie on one side of this.
_FEW_STEPS = 16
_BOOKKEEPING = frozenset({"_called", "_losses", "_loss_ids"})


def _attributes(layers: Sequence[Any]) -> list[Any]:
    """What the layers hold in Python, down to the items of their lists and dicts."""
    found = []
    for layer in layers:
        for name, value in vars(layer).items():
            if name not in _BOOKKEEPING:
                found.append(value)
                if isinstance(value, list | set | dict):
                    found += value.values() if isinstance(value, dict) else value
    return found


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _with_losses(function: Callable[[], Tensor], layers: Sequence[Any]) -> tuple[Tensor, list[Any]]:
    """The result, and the losses that each layer added meanwhile, which are taken back from it."""
    scope = get_stateless_scope()
    lists = [layer._losses for layer in layers] if scope is None else [scope.losses]
    own, lengths = [len(x._get_own_losses()) for x in layers], list(map(len, lists))
    result = function()
    added = [layer._get_own_losses()[count:] for layer, count in zip(layers, own)]
    for layer, losses in zip(layers, added):
        layer._loss_ids.difference_update(map(id, losses))
    for losses, length in zip(lists, lengths):
        del losses[length:]
    return result, added


def _keep_if_stateful(step: Callable[[], Tensor], layers: Sequence[Any]) -> Tensor | None:
    """Runs a step. Unless it changes the layers in Python, which a loop would not repeat, it is
    taken back."""
    before = _attributes(layers)
    with lifted_scope(), transaction() as frame:
        output, added = _with_losses(step, layers)
        after = _attributes(layers)
        if len(before) == len(after) and all(map(_is_same, before, after)):
            frame.written.clear()
            return None
    _add_losses(layers, added)
    return output


def _add_losses(layers: Sequence[Any], added: Sequence[Sequence[Tensor]]) -> None:
    for layer, losses in zip(layers, added):
        layer.add_loss(list(losses))


def _loop(run: Callable[..., Tensor], operands: Sequence[Any], layers: Sequence[Any]) -> Tensor:
    def step(items: list[Any]) -> tuple[Tensor, list[Any]]:
        output, added = _with_losses(functools.partial(run, *items), layers)
        return output[:, 0], added

    by_step = [x if x is None else rabbet.swapaxes(x, 0, 1)[:, :, None] for x in operands]
    outputs, added = map_steps(step, by_step)
    _add_losses(layers, [[loss.sum(0) for loss in losses] for losses in added])
    return rabbet.swapaxes(outputs, 0, 1)


def as_one_loop(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The steps still run in turn, so random draws and assignments are what they would be."""

    @functools.wraps(original)
    def call(self: Any, inputs: Any, training: Any = None, mask: Any = None) -> Tensor:
        def run(x: Any, mask: Any) -> Tensor:
            return original(self, x, training=training, mask=mask)

        def steps(start: int, stop: int | None = None) -> list[Any]:
            return [x if x is None else x[:, start:stop] for x in (inputs, mask)]

        is_long = isinstance(inputs, Tensor) and inputs.ndim > 1 and inputs.shape[1] > _FEW_STEPS
        is_valid = is_long and (mask is None or tuple(mask.shape[:2]) == inputs.shape[:2])
        if context.trace is None or not is_valid:
            return run(inputs, mask)
        done: list[Tensor] = []
        for i in range(2):  # The first step may merely build something.
            layers = self.layer._flatten_layers()
            output = _keep_if_stateful(functools.partial(run, *steps(i, i + 1)), layers)
            if output is None:
                rest = _loop(run, steps(i), layers)
                return rabbet.concatenate([*done, rest], 1) if done else rest
            done.append(output)
        return rabbet.concatenate([*done, run(*steps(len(done)))], 1)

    return call
