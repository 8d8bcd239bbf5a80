"""Keeps a holder's libraries out of sys.modules until the user's code imports them.

At that moment the process can tell whether it is in the state that the holder was in.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from disttest._platform import ownership, pytest_private, rank_coverage, when_imported
from disttest._platform.imports import lookup, variables
from disttest._platform.imports.generators import Generators
from disttest._platform.imports.log import ImportLog, Refusal
from disttest._protocol.imports import LibraryImport

# Where tests patch torch to steer a library's import.
_OFTEN_PATCHED = ("torch", "torch.cuda", "torch.distributed", "torch.nn.functional")


@dataclasses.dataclass(eq=False)
class HeldImport:
    """The record of an import that a holder has made."""

    order: LibraryImport
    is_first: bool
    """It loaded its package, which so far nothing else had needed."""
    variables: Mapping[str, str]
    """All of them, as the import found them."""
    writes: Mapping[str, str | None]
    looked_for: frozenset[str]
    needs: frozenset[str]
    """The packages that its modules refer to."""
    warned: Sequence[warnings.WarningMessage]


class InheritedImports:
    """The imports that this process has inherited, and the finder that hands them out."""

    def __init__(self) -> None:
        self.held: list[HeldImport] = []
        self.generators = Generators()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        """What the imports took, unless an earlier fork has been charged with that."""
        self.uses: dict[str, bool] = {}
        """For each package that was hidden, whether this process has come to need it."""
        self.taken: list[str] = []
        """Those that it has, in order."""
        self.unsuited: dict[str, str] = {}
        self._needed_later: set[str] = set()
        self._log: ImportLog | None = None
        self._ignored: frozenset[str] = frozenset()
        self._hidden: dict[str, dict[str, ModuleType]] = {}

    def hide(self, log: ImportLog | None, is_shared: bool) -> None:
        """For a new fork of the holder."""
        self._log, self._ignored = log, variables.OF_ONE_RANK if is_shared else frozenset()
        self._hidden = {each.order.package: {} for each in self.held if each.is_first}
        self.uses = dict.fromkeys(self._hidden, False)
        for name in [name for name in sys.modules if lookup.package_of(name) in self._hidden]:
            self._hidden[lookup.package_of(name)][name] = sys.modules.pop(name)
        for each in self.held:
            if each.order.package not in self._hidden:
                variables.apply(each.writes)
        lookup.put_first(self)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Around the import of test files.

        A package comes with all its submodules, also those that the files import only after they
        have set a variable. So the values that those saw are compared at the end.
        """
        try:
            yield
        finally:
            while needed := self._needed_later & self._hidden.keys():
                self.take(min(needed))  # For a submodule whose own import raises no event.
            for each in self.held:
                order = each.order
                if not (each.is_first or order.is_late or order.package in self._hidden):
                    names = order.changes.keys() & variables.without_harness(os.environ)
                    self._object(order.module, self._difference(each, names))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._hidden or (real := lookup.find_after(self, name, path)) is None:
            return None
        if real.has_location and lookup.file_of(self._hidden[name][name]) != real.origin:
            return real  # Another module of that name comes first here.
        spec = copy.copy(real)
        spec.loader = _Loader(self, real)  # type: ignore[assignment]
        return spec

    def take(self, package: str) -> None:
        """Puts a package in sys.modules, after the hidden ones that it needs."""
        modules = self._hidden.pop(package)
        steps = [each for each in self.held if each.order.package == package]
        self._object(package, self._objection(steps[0], modules))
        for name in self.uses:
            if name in self._hidden and name in steps[0].needs:
                self.take(name)
        self.uses[package] = True
        self.taken.append(package)
        for name, module in modules.items():
            sys.modules.setdefault(name, module)
        for name in modules:
            when_imported.note_import(name)
        self._needed_later.update(*(each.needs for each in steps[1:] if not each.order.is_late))
        for each in steps:
            variables.apply(each.writes)
            for seen in each.warned:
                # A filter may name the module, which a recorded warning does not.
                at = (name for name in modules if lookup.file_of(modules[name]) == seen.filename)
                warnings.warn_explicit(
                    seen.message, seen.category, seen.filename, seen.lineno, next(at, package)
                )

    def _objection(self, first: HeldImport, modules: Mapping[str, ModuleType]) -> str | None:
        name = first.order.package
        names = variables.without_harness({**first.variables, **os.environ})
        if difference := self._difference(first, set(names)):
            return difference
        last = max(at for at, each in enumerate(self.held) if each.order.package == name)
        looked_for = frozenset().union(*(each.looked_for for each in self.held[: last + 1]))
        if stand_ins := looked_for & lookup.stand_ins():
            return f"may use {min(stand_ins)}, which the tests provide"
        if patched := _patched_by_the_user():
            return f"is imported after the tests have replaced {patched}"
        file = lookup.file_of(modules[name])
        if file is not None and ownership.is_user(file):
            return "is part of the code under test"
        if pytest_private.lacks_rewritten_asserts(modules):
            return "has its asserts rewritten by pytest"
        return "is measured for coverage" if rank_coverage.measures(name, file) else None

    def _difference(self, held: HeldImport, names: set[str]) -> str | None:
        for name in sorted(names - self._ignored):
            value, seen = os.environ.get(name), held.variables.get(name)
            # What the libraries set comes in another order here.
            written = [each.writes[name] for each in self.held if name in each.writes]
            is_theirs = name not in held.order.changes and (
                value in written or (value is None and seen in written)
            )
            if value != seen and not is_theirs:
                return f"is imported after {name} is set, whose value differs between processes"
        return None

    def _object(self, module: str, reason: str | None) -> None:
        if reason is not None and module not in self.unsuited:
            self.unsuited[module] = reason
            if self._log is not None:
                self._log.add(Refusal(module, reason, was_given=True))


class _Loader:
    """The loader of an inherited package. For all but loading, it is the real one."""

    def __init__(self, inherited: InheritedImports, real: ModuleSpec) -> None:
        self._inherited = inherited
        self._real = real

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        """importlib hands out whatever is in sys.modules afterwards."""
        __tracebackhide__ = True
        real = self._real
        if sys.modules.get(real.name) is stand_in and not self._inherited.uses[real.name]:
            del sys.modules[real.name]
            self._inherited.take(real.name)
        elif real.loader is not None:  # The caller wants a copy of its own.
            stand_in.__spec__, stand_in.__loader__ = real, real.loader
            real.loader.exec_module(stand_in)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real.loader, name)


def _patched_by_the_user() -> str | None:
    """A function of torch's in whose place the user's code has put a mock, or its own."""
    mock = getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())
    for module in _OFTEN_PATCHED:
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            is_own = type(value) is FunctionType and ownership.is_user(value.__code__.co_filename)
            if is_own or issubclass(type(value), mock):
                return f"{module}.{name}"
    return None


INHERITED = InheritedImports()
