"""Finds modules without importing them, and tells whose they are."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType

from disttest._platform.ownership import Owner, owner_of


def package_of(module: str) -> str:
    return module.partition(".")[0]


def imported_from(modules: Iterable[object]) -> list[str]:
    """The modules among these modules' globals, and those of their classes and functions."""
    names: dict[object, None] = {}
    for module in modules:
        for value in list(object.__getattribute__(module, "__dict__").values()):
            if issubclass(kind := type(value), ModuleType):
                names[object.__getattribute__(value, "__dict__").get("__name__")] = None
            elif kind is FunctionType or issubclass(kind, type):
                names[getattr(value, "__module__", None)] = None
    return [name for name in names if isinstance(name, str)]


def find_after(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What the finders that come after this one in sys.meta_path make of the name."""
    finders = list(sys.meta_path)
    start = next((at + 1 for at, each in enumerate(finders) if each is finder), 0)
    for other in finders[start:]:
        if hasattr(other, "find_spec") and (spec := other.find_spec(name, path, None)):
            return spec
    return None


def put_first(finder: object) -> None:
    sys.meta_path[:] = [finder, *(each for each in sys.meta_path if each is not finder)]  # type: ignore[list-item]


def owner_of_spec(spec: ModuleSpec) -> Owner | None:
    """None for a module with no file: a built-in one, or a namespace package."""
    return owner_of(spec.origin) if spec.origin and spec.has_location else None


def owner_of_module(module: object) -> Owner | None:
    return owner_of(file) if (file := file_of(module)) else None


def is_loaded_library(name: str) -> bool:
    return owner_of_module(sys.modules.get(name)) is Owner.LIBRARY


def stand_ins() -> frozenset[str]:
    """The top-level names in sys.modules that stand for a mock, or for a module of the user's."""
    modules = list(sys.modules.items())
    return frozenset(name for name, module in modules if "." not in name and _is_stand_in(module))


def _is_stand_in(module: object) -> bool:
    if owner := owner_of_module(module):
        return owner is Owner.USER
    return not isinstance(getattr(module, "__dict__", {}).get("__spec__"), ModuleSpec)


def file_of(module: object) -> str | None:
    """Never runs the `__getattr__` of a lazy module."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) and file.startswith("/") else None
