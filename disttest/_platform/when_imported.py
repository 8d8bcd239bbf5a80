"""Runs code once a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from disttest._platform.imports import lookup

__tracebackhide__ = True

_callbacks: dict[str, list[Callable[[], object]]] = {}


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Calls it now if the module is there, or else as soon as the module's own code has run."""
    if name in sys.modules:
        callback()
    else:
        _callbacks.setdefault(name, []).append(callback)
        lookup.put_first(_Finder)


def note_import(name: str) -> None:
    """Also for a module that a holder has imported, and that so passes no finder."""
    for callback in _callbacks.pop(name, ()):
        callback()


class _Finder:
    """A finder that finds nothing of its own."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = lookup.find_after(cls, name, path) if name in _callbacks else None
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """A stand-in for a module's loader, until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        note_import(self._spec.name)
