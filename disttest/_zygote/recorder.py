"""Imports a library in a holder, and tells whether a fork can stand for a process that did so."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any, NoReturn
from unittest import mock

from disttest._config import environment
from disttest._platform import ownership
from disttest._platform.imports import lookup, variables
from disttest._platform.imports.hazards import ProcessState
from disttest._platform.imports.inherited import INHERITED, HeldImport
from disttest._protocol.imports import LibraryImport
from disttest._torch import cuda, groups


class ImportRecorder:
    """One import. It is also a finder that finds nothing, to see what the library looks for."""

    def __init__(
        self, order: LibraryImport, is_shared: bool, refuse: Callable[[str], NoReturn]
    ) -> None:
        """`refuse` is told why the import cannot be held, in words that go on from its name."""
        self.is_first = order.package not in sys.modules
        self._order = order
        self._is_shared = is_shared
        self._refuse = refuse
        self._searched: list[str] = []

    def run(self, refused: Mapping[str, str]) -> None:
        order, state, before = self._order, ProcessState(), set(sys.modules)
        start = perf_counter()
        with self._context(), warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            found = dict(os.environ)
            try:
                with self._guards(), INHERITED.generators.noted():
                    importlib.import_module(order.module)
            except BaseException as error:
                self._refuse(f"raises {type(error).__name__} outside a rank")
            writes = variables.changes(found, os.environ)
        INHERITED.seconds[order.package] += perf_counter() - start
        looked_for = frozenset(name for name in self._searched if "." not in name)
        if stand_ins := looked_for & order.stand_ins:
            self._refuse(f"imports {min(stand_ins)}, which the tests provide")
        for name in sorted(sys.modules.keys() - before):
            if name in refused:
                self._refuse(f"imports {name}, which {refused[name]}")
            if lookup.owner_of_module(sys.modules[name]) is ownership.Owner.USER:
                self._refuse(f"imports your module {name}")
        if hazard := state.hazard():
            self._refuse(hazard)
        needs = _packages_in(sys.modules[name] for name in sys.modules.keys() - before)
        held = HeldImport(order, self.is_first, found, writes, looked_for, needs, warned)
        INHERITED.held.append(held)

    def finished_parts(self) -> list[str]:
        """During the import: the modules of other libraries that it has loaded so far."""
        busy = set(_running_packages())
        loaded = filter(lookup.is_loaded_library, dict.fromkeys(self._searched))
        return [name for name in loaded if lookup.package_of(name) not in busy] if busy else []

    def find_spec(self, name: str, *_: object) -> None:
        self._searched.append(name)

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        """The variables and the search path that the user's code has when it makes the import."""
        own_variables, own_path = dict(os.environ), list(sys.path)
        for earlier in INHERITED.held:
            variables.apply(earlier.writes)
        variables.apply(self._order.changes)
        variables.apply(dict.fromkeys(variables.OF_ONE_RANK if self._is_shared else ()))
        sys.path[:] = given = list(self._order.search_path or own_path)
        yield
        environment.replace_variables(own_variables)
        sys.path[:] = own_path + [entry for entry in sys.path if entry not in given]

    @contextlib.contextmanager
    def _guards(self) -> Iterator[None]:
        make_folder, is_importing = tempfile.mkdtemp, True

        def refuse_unless_torchs(reason: str) -> None:
            if is_importing and next(_running_packages(), "") != "torch":
                self._refuse(reason)

        def guard_folder(*args: Any, **kwargs: Any) -> Any:
            refuse_unless_torchs("makes a temporary folder")  # The first rank to exit removes it.
            return make_folder(*args, **kwargs)

        def guard_variable(name: str) -> None:
            if name in variables.OF_ONE_RANK:
                refuse_unless_torchs(f"reads {name}")

        with contextlib.ExitStack() as stack:
            stack.enter_context(cuda.forbidden(lambda: self._refuse("starts CUDA")))
            stack.enter_context(mock.patch.object(tempfile, "mkdtemp", guard_folder))
            if self._is_shared:
                stack.enter_context(variables.reads_reported(guard_variable))
            # An import at the top of a file comes before the group in a real job too.
            if self._order.is_late:
                reason = "asks for the process group, which a holder lacks"
                stack.enter_context(groups.uses_reported(lambda: refuse_unless_torchs(reason)))
            lookup.put_first(self)
            stack.callback(sys.meta_path.remove, self)
            yield
        is_importing = False  # A library may have kept one of the functions.


def _packages_in(modules: Iterable[object]) -> frozenset[str]:
    return frozenset(map(lookup.package_of, lookup.imported_from(filter(lookup.file_of, modules))))


def _running_packages() -> Iterator[str]:
    """Those whose modules are being run for the import, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is ImportRecorder.run.__code__:
            return
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") is not None:
            yield lookup.package_of(frame.f_globals["__spec__"].name)
