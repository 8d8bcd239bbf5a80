"""Lets a test file import the modules beside it, without those hiding anyone else's.

pytest puts each test's folder first on sys.path, where a `sched.py` hides the standard library's,
and keeps one module of each name, so that `a/unit_test.py` and `b/unit_test.py` clash. Here:

- The folder goes behind the standard library. Under Bazel it goes last, since a py_test's folder
  hides no package either. Elsewhere a checkout must go on hiding its own installed copy.
- The folder's own files find a sibling before any package of that name, wherever that lies.
- Where two folders have a module of one name, sys.modules holds that of the folder in use.

A module keeps the name that pytest would give it, whatever else the process has imported. Ranks
import fewer files than the controller, and pickles must mean the same in all of them.
"""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Callable, Generator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import pytest


class SiblingImports:
    """A finder for sys.meta_path, and the plugin that follows which test's folder is in use."""

    def __init__(self, goes_last: bool) -> None:
        self._goes_last = goes_last
        self._folder_by_file: dict[Path, str] = {}
        self._folders: set[str] = set()
        self._added_to_path: set[str] = set()
        self._in_use: str | None = None
        self._being_imported: tuple[str, str] | None = None
        self._set_aside: dict[str, dict[str, ModuleType]] = collections.defaultdict(dict)

    def import_file(
        self, import_path: Callable[..., ModuleType], path: Path, **options: Any
    ) -> ModuleType:
        """Takes the place of pytest's `import_path`."""
        __tracebackhide__ = True
        if options.get("consider_namespace_packages"):
            return import_path(path, **options)
        folder, top_name = _import_root(path)
        self._folder_by_file[path] = folder
        self._folders.add(folder)
        if folder not in sys.path:
            sys.path.insert(len(sys.path) if self._goes_last else _behind_stdlib(), folder)
            self._added_to_path.add(folder)
        self._use(folder)
        self._set_aside_foreign(top_name, folder, owners=self._folders)
        self._being_imported = (top_name, folder)
        try:
            module = import_path(path, **options | {"mode": "append"})
        finally:
            self._being_imported = None
        # pytest drops each conftest from sys.modules when it comes to the next.
        self._set_aside[folder][module.__name__] = module
        return module

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if folder := self._folder_by_file.get(item.path):
            self._use(folder)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """The controller sets no test up that runs on ranks, but it unpickles what they raise."""
        self.pytest_runtest_setup(item)
        return (yield)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if path is not None or not (folders := self._folders_to_prefer(name)):
            return None
        plain = PathFinder.find_spec(name, folders)
        if plain is None or plain.origin is None:
            return None
        # Among the other finders is the one that rewrites assertions.
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, folders)
                if spec is not None and spec.origin == plain.origin:
                    return spec
        return plain

    def _folders_to_prefer(self, name: str) -> list[str]:
        """The importer's own folder, and then those of the conftests above it."""
        if self._being_imported and self._being_imported[0] == name:
            return [self._being_imported[1]]
        if name in sys.stdlib_module_names:
            return []
        own = _root_of(_importer_globals())
        if own is None or own not in self._folders:
            return []
        return [own, *(each for each in map(str, Path(own).parents) if each in self._folders)]

    def _use(self, folder: str) -> None:
        if folder == self._in_use:
            return
        self._in_use = folder
        # A spawned child has only sys.path to go by.
        if folder in self._added_to_path and folder in sys.path:
            first = next(at for at, entry in enumerate(sys.path) if entry in self._added_to_path)
            sys.path.remove(folder)
            sys.path.insert(first, folder)
        if len(self._folders) == 1:
            return
        own = self._set_aside[folder]
        for name in _module_names(folder):
            self._set_aside_foreign(
                name, folder, owners=self._folders if name in own else self._added_to_path
            )
        for name, module in own.items():
            sys.modules.setdefault(name, module)

    def _set_aside_foreign(self, name: str, folder: str, owners: set[str]) -> None:
        """Takes the module out of sys.modules, with its submodules, if another folder owns it."""
        module = sys.modules.get(name)
        owner = _root_of(getattr(module, "__dict__", {}))
        if owner is not None and owner != folder and owner in owners:
            for each in [each for each in sys.modules if each.partition(".")[0] == name]:
                self._set_aside[owner][each] = sys.modules.pop(each)


def _behind_stdlib() -> int:
    stdlib = os.path.dirname(os.__file__)
    entries = (stdlib, os.path.join(stdlib, "lib-dynload"))
    ends = [at + 1 for at, entry in enumerate(sys.path) if entry in entries]
    return max(ends, default=len(sys.path))


def _import_root(path: Path) -> tuple[str, str]:
    """The folder that a file is imported from, and the first part of its module's name."""
    top = path.with_suffix("")
    while (top.parent / "__init__.py").is_file() and top.parent.name.isidentifier():
        top = top.parent
    return str(top.parent), top.name


def _root_of(module_globals: Mapping[str, Any]) -> str | None:
    """The entry of sys.path that a module was found under."""
    name, path = module_globals.get("__name__"), module_globals.get("__file__")
    if not isinstance(name, str) or not isinstance(path, str):
        return None
    for _ in range(name.count(".") + 1 + ("__path__" in module_globals)):
        path = os.path.dirname(path)
    return str(path)


def _importer_globals() -> Mapping[str, Any]:
    """Those of the code that asked for the import in progress."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith((__name__, "importlib")):
        frame = frame.f_back
    return frame.f_globals if frame else {}


def _module_names(folder: str) -> list[str]:
    names = (entry.removesuffix(".py") for entry in os.listdir(folder))
    return [name for name in names if name in sys.modules and _has_module(folder, name)]


def _has_module(folder: str, name: str) -> bool:
    return Path(folder, f"{name}.py").is_file() or Path(folder, name, "__init__.py").is_file()
