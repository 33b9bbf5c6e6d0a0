"""What a patch is, and how it is applied."""

import functools
import importlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Method = Callable[..., Any]


class Patch(NamedTuple):
    target: str  # "module:name", or "module:Class.name".
    wrapper: Callable[[Any], Any]  # Is given the target, and returns what takes its place.
    reason: str
    # Whether to wrap the method's overrides instead, in all subclasses, present and future.
    in_subclasses: bool = False

    def locate(self) -> tuple[Any, str]:
        """The module or class that has the target, and its name there."""
        module, path = self.target.split(":")
        *classes, name = path.split(".")
        owner = functools.reduce(getattr, classes, importlib.import_module(module))
        if name not in dir(owner):  # `hasattr` would find a `__call__` on any class.
            raise AttributeError(f"{owner.__name__} has no attribute {name!r}")
        return owner, name


def replaced_by(replacement: Any) -> Callable[[Any], Any]:
    """The wrapper of a patch that has no use for the original."""
    return lambda original: replacement


def _wrap_overrides(base: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    def wrap(subclass: type) -> None:
        if name in vars(subclass):
            setattr(subclass, name, wrapper(getattr(subclass, name)))

    def descendants(parent: Any) -> set[type]:
        return {x for child in parent.__subclasses__() for x in (child, *descendants(child))}

    earlier = vars(base).get("__init_subclass__")

    def init_subclass(subclass: type, **kwargs: Any) -> None:
        if earlier:
            earlier.__func__(subclass, **kwargs)
        else:
            super(base, subclass).__init_subclass__(**kwargs)
        wrap(subclass)

    for subclass in descendants(base):
        wrap(subclass)
    base.__init_subclass__ = classmethod(init_subclass)


def apply_patches(patches: Iterable[Patch]) -> None:
    """A target that is missing gives a warning, since most programs never reach any one of them."""
    for patch in patches:
        try:
            owner, name = patch.locate()
        except (ImportError, AttributeError) as error:
            warnings.warn(
                f"Rabbet cannot patch {patch.target} ({error}). Install the versions of Keras and "
                f"KerasHub that Rabbet supports, or this stays unfixed: {patch.reason}",
                RuntimeWarning,
                stacklevel=2,
            )
            continue
        if patch.in_subclasses:
            _wrap_overrides(owner, name, patch.wrapper)
        else:
            setattr(owner, name, patch.wrapper(getattr(owner, name)))
