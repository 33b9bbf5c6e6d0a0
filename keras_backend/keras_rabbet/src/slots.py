"""Gives a built optimizer slots for weights that the model has gained since.

Keras has no way to add any, so the optimizer is built again, as it would be on loading the model,
and each old slot's value moves to its successor.
"""

from collections.abc import Iterator
from typing import Any

from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_rabbet.src.variable import Variable
from rabbet.context import context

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
    """Whether there was any weight to add them for."""
    optimizer = model.optimizer
    if not isinstance(optimizer, BaseOptimizer) or not optimizer.built:
        return False
    known = {id(weight): weight for weight in optimizer._trainable_variables}
    if all(id(weight) in known for weight in model.trainable_variables):
        return False
    weights = {id(v): v for v in model.variables if v.trainable or id(v) in known} | known

    before = [(part, _slots(part)) for part in _parts(optimizer)]
    for part, _ in before:
        part.built, part._trainable_variables_indices = False, {}
    with context.outside_traces():
        optimizer.build(list(weights.values()))
    for part, old_slots in before:
        new_slots = _slots(part)
        for key, old in old_slots.items():
            if new_slots.get(key, old) is not old:
                new_slots[key]._cell = old._cell
                part._tracker.untrack(old)
    return True
