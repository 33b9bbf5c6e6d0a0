"""Notices when something that a trace has baked in, such as `trainable` or a rate, is changed."""

from typing import Any

from rabbet.context import context

# Counts new variables and the edits to all layers and variables, so that a step can tell at a
# glance that there were none.
total = 0

_ATTRIBUTE = "_rabbet_edits"
_SCALARS = (bool, int, float, str, type(None))


def note(owner: Any, name: str, value: Any) -> None:
    """Call this before an attribute is set. What traced code sets on itself does not count."""
    global total
    state = vars(owner)
    if name not in state or state[name] is value or context.trace is not None:
        return
    old = state[name]
    if not (isinstance(old, _SCALARS) and type(old) is type(value) and old == value):
        state[_ATTRIBUTE] = count(owner) + 1
        total += 1


def note_new_variable() -> None:
    global total
    total += 1


def count(owner: Any) -> int:
    return vars(owner).get(_ATTRIBUTE, 0)
