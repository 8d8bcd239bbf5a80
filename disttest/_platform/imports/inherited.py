"""Keeps inherited libraries out of sys.modules until the user's code imports them.

At that moment the process can tell whether its own import would have given the same.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import copy
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import ModuleType
from typing import Any

from disttest._platform import ownership, pytest_private, rank_coverage
from disttest._platform.imports import lookup, variables
from disttest._platform.imports.package import Package, patched_by_the_user


class InheritedImports:
    """The libraries that this process has inherited, and the finder that hands them out."""

    def __init__(self) -> None:
        self.packages: dict[str, Package] = {}
        self.seconds: dict[str, float] = collections.defaultdict(float)
        """What their imports took in this run."""
        self.taken: list[str] = []
        self.unsuited: dict[str, str] = {}
        self.can_start_over = True
        """Whether the work of this process is done again if a package turns out not to suit it."""
        self._has_one_chance = False
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        self._extensions: dict[str, ModuleType] = {}
        self._unsettled: list[tuple[Package, int]] = []

    def hide_all(self) -> None:
        """For a new fork of the process that has made the imports."""
        self.taken, self.unsuited, self.can_start_over = [], {}, True
        self._unsettled = [(each, -1) for each in self.packages.values() if not each.can_hide]
        names = {name for name, each in self.packages.items() if each.can_hide}
        for module in [name for name in sys.modules if lookup.package_of(name) in names]:
            self._hidden.setdefault(lookup.package_of(module), {})[module] = sys.modules.pop(module)
        if self._hidden:
            lookup.put_first(self)

    def never_start_over(self) -> None:
        """For a process whose forks are not replaced. They run an unsuitable package anew."""
        self._has_one_chance = True

    def show_all(self) -> None:
        """For a process that is to add to the packages, and runs no test itself."""
        while self._hidden:
            sys.modules.update(self._hidden.popitem()[1])

    def has(self, module: str) -> bool:
        return module in self._hidden.get(lookup.package_of(module), ())

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Around the import of test files.

        A package comes with all its submodules, also those that the files import only after they
        have set a variable. So what those have read is compared again at the end.
        """
        before, self.can_start_over = self.can_start_over, True
        try:
            yield
        finally:
            self.can_start_over = before
            for package, turn in self._unsettled:
                if name := package.changed_variable(self.packages.values(), after=turn):
                    self._refuse(package, _reads(name))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._hidden and name not in self._extensions:
            return None
        if (real := lookup.find_after(self, name, path)) is None:
            return None
        module = self._extensions.get(name) or self._hidden[name].get(name)
        if real.has_location and lookup.file_of(module) not in (real.origin, None):
            return real  # Another module of that name comes first here.
        spec = copy.copy(real)
        spec.loader = _Loader(self, real)  # type: ignore[assignment]
        return spec

    def take(self, name: str) -> bool:
        """Puts a package in sys.modules, with those that it needs. False if it must be run anew."""
        if name in self._extensions:
            sys.modules[name] = self._extensions.pop(name)
            return True
        if name not in self._hidden:
            return False
        packages = self._with_needs(name)
        reasons = {each: why for each in packages if (why := self._objection(each, packages, name))}
        if not reasons and (patched := patched_by_the_user()):
            reasons[self.packages[name]] = f"is imported after the tests have replaced {patched}"
        for package, reason in reasons.items():
            self._refuse(package, reason)
        if reasons and (self._has_one_chance or not self.can_start_over):
            self._discard({each.name for each in reasons})
            return False
        for package in packages:
            sys.modules.update(self._hidden.pop(package.name))
            self.taken.append(package.name)
            self._unsettled.append((package, self.packages[name].turn))
        for package in sorted(packages, key=lambda each: each.turn):
            _repeat_effects(package)
        return True

    def _with_needs(self, name: str) -> list[Package]:
        found = [self.packages[name]]
        for package in found:
            needed = (self.packages[each] for each in package.needs if each in self._hidden)
            found.extend(each for each in needed if each not in found)
        return found

    def _objection(self, package: Package, companions: list[Package], asked: str) -> str | None:
        name, modules = package.name, self._hidden[package.name]
        if variable := package.changed_variable(companions):
            return _reads(variable)
        if name != asked and name in sys.modules:
            return "is replaced in sys.modules by the tests"
        if stand_in := next(filter(_is_provided, package.missing), None):
            return f"looks for {stand_in}, which the tests provide"
        file, spec = lookup.file_of(modules.get(name)), lookup.find_after(self, name, None)
        if file is not None and (spec is None or spec.origin not in (file, None)):
            return "is hidden by another module of that name"
        if file is not None and ownership.is_user(file):
            return "is part of the code under test"
        if pytest_private.lacks_rewritten_asserts(modules):
            return "has its asserts rewritten by pytest"
        if rank_coverage.measures(name, file):
            return "is measured for coverage"
        return None

    def _refuse(self, package: Package, reason: str) -> None:
        self.unsuited.setdefault(package.name, reason)
        package.refusals.add(package.name, reason)

    def _discard(self, names: set[str]) -> None:
        """With all that need them. Compiled modules are kept, since many load only once."""
        for name in [each for each in self._hidden if _any_in(self._with_needs(each), names)]:
            for module_name, module in self._hidden.pop(name).items():
                if (lookup.file_of(module) or "").endswith(tuple(EXTENSION_SUFFIXES)):
                    self._extensions[module_name] = module


class _Loader:
    """The loader of an inherited module. For all but loading, it is the real one."""

    def __init__(self, inherited: InheritedImports, real: ModuleSpec) -> None:
        self._inherited = inherited
        self._real = real

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        """importlib hands out whatever is in sys.modules afterwards."""
        __tracebackhide__ = True
        real = self._real
        if sys.modules.get(real.name) is not stand_in:  # The caller wants a copy of its own.
            stand_in.__spec__, stand_in.__loader__ = real, real.loader
            module = stand_in
        elif self._inherited.take(real.name):
            return
        else:
            module = sys.modules[real.name] = importlib.util.module_from_spec(real)
        if real.loader is not None:
            real.loader.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real.loader, name)


def _is_provided(name: str) -> bool:
    """Whether the user has put a mock in sys.modules, or a module of their own."""
    if (module := sys.modules.get(name)) is None:
        return False
    if file := lookup.file_of(module):
        return ownership.is_user(file)
    return not isinstance(getattr(module, "__spec__", None), ModuleSpec)


def _any_in(packages: list[Package], names: set[str]) -> bool:
    return any(each.name in names for each in packages)


def _reads(variable: str) -> str:
    return f"reads {variable}, whose value differs between processes"


def _repeat_effects(package: Package) -> None:
    variables.apply(package.writes)
    for handler in package.exit_handlers:
        atexit.register(handler)
    for each in package.warned:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


INHERITED = InheritedImports()
