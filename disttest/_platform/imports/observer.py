"""Times a process's imports, and tells which of them the user's code makes of libraries."""

from __future__ import annotations

import collections
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from time import perf_counter  # By name, or a test's mock would get the call.
from types import FrameType

from disttest._platform.imports import lookup
from disttest._platform.imports.variables import changes
from disttest._platform.ownership import Owner, is_user
from disttest._protocol.imports import LibraryImport


@dataclasses.dataclass
class _Running:
    """An import that is under way."""

    package: str
    start: float
    variables: Mapping[str, str] | None
    """Set for torch and libraries, whose own imports count as part of them."""
    order: LibraryImport | None = None
    nested_seconds: float = 0.0


class ImportObserver:
    """A finder that finds nothing of its own. It adds no frame to the stack of an import."""

    def __init__(
        self,
        on_begin: Callable[[LibraryImport], None] = lambda _: None,
        on_end: Callable[[LibraryImport], None] = lambda _: None,
    ) -> None:
        """The two are called around each import of a library, or of a part of torch."""
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.total_seconds = 0.0
        self._on_begin = on_begin
        self._on_end = on_end
        self._variables: dict[str, str | None] = dict(os.environ)
        self._running: list[_Running] = []
        self._thread = threading.get_ident()
        self._spec_class = _spec_class(self._begin, self._end)

    def install(self) -> None:
        lookup.put_first(self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        is_nested = bool(self._running) and self._running[-1].variables is not None
        if is_nested or target is not None or threading.get_ident() != self._thread:
            return None
        spec = lookup.find_after(self, name, path)
        if type(spec) is ModuleSpec:
            spec.__class__ = self._spec_class
        return spec

    def _begin(self, spec: ModuleSpec) -> None:
        owner = lookup.owner_of_spec(spec)
        variables = dict(os.environ) if owner in (Owner.LIBRARY, Owner.TORCH) else None
        parts = 2 if owner is Owner.TORCH else 1  # Such as torch._dynamo.
        package = ".".join(spec.name.split(".")[:parts])
        self._running.append(_Running(package, perf_counter(), variables))
        if variables is not None and (owner is Owner.TORCH or _is_for_the_user(sys._getframe())):
            stand_ins = frozenset() if owner is Owner.TORCH else lookup.stand_ins()
            path = tuple(map(str, sys.path))
            order = LibraryImport(spec.name, changes(self._variables, variables), path, stand_ins)
            self._running[-1].order = order
            self._on_begin(order)

    def _end(self) -> None:
        ended = self._running.pop()
        seconds = perf_counter() - ended.start
        self.seconds[ended.package] += seconds - ended.nested_seconds
        if self._running:
            self._running[-1].nested_seconds += seconds
        else:
            self.total_seconds += seconds
        if ended.variables is not None:  # What a library sets, it will set again.
            self._variables |= changes(ended.variables, os.environ)
        if ended.order is not None:
            self._on_end(ended.order)


def _spec_class(begin: Callable[[ModuleSpec], None], end: Callable[[], None]) -> type[ModuleSpec]:
    class ObservedSpec(ModuleSpec):
        """importlib sets `_initializing` around the run of a module, and not for a mere search."""

        def __setattr__(self, name: str, value: object) -> None:
            was_running = vars(self).get("_initializing")
            object.__setattr__(self, name, value)
            if name == "_initializing" and value and not was_running:
                begin(self)
            elif name == "_initializing" and was_running and not value:
                object.__setattr__(self, "__class__", ModuleSpec)
                end()

    return ObservedSpec


def _is_for_the_user(frame: FrameType | None) -> bool:
    """Whether the user's code has been entered since pytest last called a hook."""
    while frame is not None and frame.f_globals.get("__package__") != "pluggy":
        if is_user(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False
