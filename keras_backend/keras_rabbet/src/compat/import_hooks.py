"""Runs a function once a module has been imported, without importing it."""

import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _PostImportHook(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the module's own loader, until that has succeeded once."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                self._loader: Any = spec.loader
                spec.loader = self
                return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        # A new list, since another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._callback()


def after_import(name: str, callback: Callable[[], None]) -> None:
    """The module must be written in Python, and its import must not have begun."""
    sys.meta_path = [_PostImportHook(name, callback), *sys.meta_path]
