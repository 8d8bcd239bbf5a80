"""Imports a library for forks to inherit, and records what that import depends on and does."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import importlib
import itertools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from time import perf_counter
from types import FrameType
from typing import Any
from unittest import mock

from disttest._config import environment
from disttest._platform import ownership
from disttest._platform.imports import lookup, variables
from disttest._platform.imports.hazards import ProcessState
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.package import Package, Read, is_rank_variable, variable_names
from disttest._platform.imports.refusals import Refusals
from disttest._protocol.imports import LibraryImport

# disttest sets it during the import, so that asking for GPUs does not start CUDA.
_OWN_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"
_turns = itertools.count()


class ImportRecorder(variables.Listener):
    """The maker of a process's library imports."""

    def __init__(
        self,
        refusals: Refusals,
        rank_variables: Mapping[str, str] | None,
        on_hazard: Callable[[str], None],
    ) -> None:
        """With no `rank_variables`, the imports must suit every rank.

        `on_hazard` is told why an import cannot be shared, as early as possible.
        """
        self.names_read: set[str] = set()
        """The variables whose values came from this process, and not from an order."""
        self._refusals = refusals
        self._rank_variables = rank_variables
        self._on_hazard = on_hazard
        self._order = LibraryImport("")
        self._turn = 0
        self._refused: Mapping[str, str] = {}
        self._searched: list[str] = []
        self._needs: set[tuple[str, str]] = set()
        self._set_by_torch = {_OWN_VARIABLE}
        self._is_recording = False
        tempfile.gettempdir()  # Or the first library to ask would seem to read TMPDIR.

    def run(self, order: LibraryImport) -> None:
        if order.module in sys.modules:
            return
        self._order, self._turn, self._searched = order, next(_turns), []
        self._refused = self._refusals.read()
        state, start, before = ProcessState(), perf_counter(), set(sys.modules)
        self._package(order.package)
        try:
            with self._context(), self._listening():
                importlib.import_module(order.module)
        except BaseException as error:
            if not isinstance(error, ModuleNotFoundError) or error.name != order.module:
                self._on_hazard(f"raises {type(error).__name__} outside a rank")
        INHERITED.seconds[order.package] += perf_counter() - start
        self._link_packages()
        for name in sys.modules.keys() - before:
            if (file := lookup.file_of(sys.modules[name])) and ownership.is_user(file):
                self._on_hazard(f"imports your module {name}")
        if hazard := state.hazard():
            self._on_hazard(hazard)

    def finished_parts(self) -> list[str]:
        """During an import: the modules of other packages that it has loaded so far."""
        busy = set(_running_packages())
        if not busy:  # It is over, and any of them may be to blame.
            return []
        wanted = (ownership.Owner.LIBRARY, ownership.Owner.TORCH)
        files = {name: lookup.file_of(sys.modules.get(name)) for name in self._searched}
        return [
            name
            for name, file in files.items()
            if file and ownership.owner_of(file) in wanted and lookup.package_of(name) not in busy
        ]

    def find_spec(self, name: str, *_: object) -> None:
        self._searched.append(name)
        if "." not in name:
            self._package(name)
            self._needs.add((next(_running_packages(), name), name))

    def read(self, name: str, value: str | None) -> None:
        package = self._culprit()
        if name in self._set_by_torch or name in package.writes:
            return
        if not name.startswith(variables.prefix_of_interest()):
            return
        # Each gang has a port of its own.
        if name == "MASTER_PORT" or (self._rank_variables is None and is_rank_variable(name)):
            self._on_hazard(f"reads {name}")
        package.reads.add(Read(name, value, self._turn))
        if is_rank_variable(name) or name not in self._order.changes:
            self.names_read.add(name)

    def wrote(self, name: str, value: str | None) -> None:
        if next(_running_packages(), "") != "torch":
            self._culprit().writes[name] = value
            return
        self._set_by_torch.add(name)  # Its caches, which it works out again if they are not set.
        for package in INHERITED.packages.values():
            package.reads -= {each for each in package.reads if each.name == name}

    def listed(self, names: list[str]) -> None:
        prefix = variables.prefix_of_interest()
        self._culprit().listed[prefix] = variable_names(names, prefix)

    def _package(self, name: str) -> Package:
        if name not in INHERITED.packages:
            can_hide = name not in sys.modules and name not in sys.stdlib_module_names
            INHERITED.packages[name] = Package(name, self._refusals, self._turn, can_hide)
        return INHERITED.packages[name]

    def _culprit(self) -> Package:
        """The innermost library that is being imported."""
        running = (INHERITED.packages.get(name) for name in _running_packages())
        libraries = (each for each in running if each is not None and each.can_hide)
        return next(libraries, INHERITED.packages[self._order.package])

    def _link_packages(self) -> None:
        packages, staying = INHERITED.packages, []
        for name in packages.keys() & self._searched:
            if name not in sys.modules:
                del packages[name]
            elif name in self._refused and packages[name].can_hide:
                self._on_hazard(f"imports {name}, which {self._refused[name]}")
        for user, used in self._needs:
            if user in packages and packages[user].can_hide:
                packages[user].needs.add(used)
                if used not in sys.modules:
                    packages[user].missing.add(used)
            elif not user.startswith("importlib"):
                staying.append(used)
        self._needs.clear()
        for name in staying:  # Such as sympy, once torch has imported it.
            if name in packages and packages[name].can_hide and name in sys.modules:
                packages[name].can_hide = False
                staying.extend(packages[name].needs)

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        own_variables, own_path = dict(os.environ), list(sys.path)
        for package in INHERITED.packages.values():
            variables.apply(package.writes)
        os.environ.update(self._rank_variables or {})
        changes = self._order.changes.items()
        variables.apply({name: value for name, value in changes if not is_rank_variable(name)})
        sys.path[:] = given = list(self._order.search_path or own_path)
        try:
            yield
        finally:
            environment.replace_variables(own_variables)
            sys.path[:] = own_path + [entry for entry in sys.path if entry not in given]

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        replacements: Collection[tuple[object, str, Callable[..., Any]]] = (
            (builtins, "__import__", self._import),
            (atexit, "register", self._register),
            (tempfile, "mkdtemp", self._make_folder),
            (warnings, "showwarning", self._show_warning),
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("always")
            for owner, name, replacement in replacements:
                stand_in = self._while_recording(replacement, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, stand_in))
            stack.enter_context(variables.reported_to(self))
            lookup.put_first(self)
            stack.callback(sys.meta_path.remove, self)
            stack.enter_context(mock.patch.object(self, "_is_recording", True))
            yield

    def _while_recording(self, replacement: Callable[..., Any], original: Any) -> Any:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._is_recording:  # A library may keep this function.
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    def _import(self, original: Any, /, name: str, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and args[0] and not args[3]:  # An import statement, and not relative.
            self._needs.add((lookup.package_of(str(args[0].get("__name__"))), name.split(".")[0]))
        return original(name, *args, **kwargs)

    def _register(self, original: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        package = self._culprit()
        # The handlers of torch and Python are dropped in ranks, as if imported with the rest.
        if next(_running_packages(), "") == package.name and package.can_hide:
            is_pythons = str(getattr(handler, "__module__", "")) in sys.stdlib_module_names
            if args or kwargs or not is_pythons:
                package.exit_handlers.append(functools.partial(handler, *args, **kwargs))
        return handler

    def _make_folder(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if next(_running_packages(), "") != "torch":
            self._on_hazard("makes a temporary folder")
        return original(*args, **kwargs)

    def _show_warning(self, original: Any, /, *details: Any) -> None:
        self._culprit().warned.append(warnings.WarningMessage(*details[:4]))


def _running_packages() -> Iterator[str]:
    """Those whose modules are being run, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not ImportRecorder.run.__code__:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") is not None:
            yield lookup.package_of(frame.f_globals["__spec__"].name)
        frame = frame.f_back
