"""Keeps an optimizer's slots in step with its model's weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_rabbet.src.variable import Variable
from rabbet.core.context import context
from rabbet.core.state import transaction

_LISTS_OF_OTHERS = ("_variables", "_trainable_variables")


def _parts(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and those that it wraps."""
    yield optimizer
    for value in vars(optimizer).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, BaseOptimizer):
                yield from _parts(item)


def _slots(optimizer: Any) -> dict[tuple[str, Any], Variable]:
    """By attribute and, in a list with an item for each weight, by that weight."""
    weights = [id(weight) for weight in optimizer._trainable_variables]
    found: dict[tuple[str, Any], Any] = {}
    for name, value in vars(optimizer).items():
        if isinstance(value, dict):
            found.update({(name, key): item for key, item in value.items()})
        elif isinstance(value, list | tuple) and name not in _LISTS_OF_OTHERS:
            keys = weights if len(value) == len(weights) else range(len(value))
            found.update({(name, key): item for key, item in zip(keys, value)})
        else:
            found[name, None] = value
    own = set(map(id, optimizer._variables))
    return {key: item for key, item in found.items() if id(item) in own}


def add_slots(model: Any) -> bool:
    """Give a built optimizer slots for the weights that the model has gained, if there are any.

    Keras has no way to add some, so the optimizer is built again, as it would be on loading the
    model, and each old slot's value moves to its successor.
    """
    optimizer = model.optimizer
    if not isinstance(optimizer, BaseOptimizer) or not optimizer.built:
        return False
    known = {id(weight): weight for weight in optimizer._trainable_variables}
    if all(id(weight) in known for weight in model.trainable_variables):
        return False
    weights = {id(v): v for v in model.variables if v.trainable or id(v) in known} | known

    before = [(part, _slots(part)) for part in _parts(optimizer)]
    with context.outside_traces(), built_whole(optimizer):
        for part, _ in before:
            part.built, part._trainable_variables_indices = False, {}
        optimizer.build(list(weights.values()))
        for part, old_slots in before:
            # Keras starts an average at 0, and skips that value only on the very first step.
            for weight, average in zip(weights.values(), _averages(part)):
                if average is not None:
                    average.assign(weight)
            new_slots = _slots(part)
            for key, old in old_slots.items():
                if new_slots.get(key, old) is not old:
                    new_slots[key]._cell = old._cell
                    part._tracker.untrack(old)
    return True


def _averages(optimizer: Any) -> Sequence[Variable | None]:
    return getattr(optimizer, "_model_variables_moving_average", ())


def finalize(optimizer: Any, trained: Sequence[Variable]) -> None:
    """End a `fit`. Keras pairs weights with their moving averages by position, so it is given all
    that the optimizer knows. Those that were not trained keep their values."""
    averaging = [part for part in _parts(optimizer) if part.use_ema]
    if not averaging:
        optimizer.finalize_variable_values(trained)
    elif int(averaging[0]._iterations):  # Until then, the averages are 0.
        weights, is_trained = averaging[0]._trainable_variables, set(map(id, trained))
        with transaction() as frame:
            optimizer.finalize_variable_values(weights)
            for weight in weights:
                if id(weight) not in is_trained:
                    frame.written.pop(weight._cell, None)


@contextlib.contextmanager
def built_whole(optimizer: Any) -> Iterator[None]:
    """Undo a build that is interrupted. Keras marks an optimizer as built before it has slots."""
    owners = [x for part in _parts(optimizer) for x in (part, part._tracker)]
    containers = [vars(owner) for owner in owners]
    containers += [x for state in containers for x in state.values() if isinstance(x, list | dict)]
    containers += [ids for part in _parts(optimizer) for ids in part._tracker.stored_ids.values()]
    saved = [(container, container.copy()) for container in containers]
    try:
        yield
    except BaseException:
        for container, contents in saved:
            kind = type(contents)  # The plain one, whose methods track nothing.
            kind.clear(container)
            kind.__init__(container, contents)
        raise
