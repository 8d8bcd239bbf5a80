"""What a thread could yet touch, judged from its stack, its data and the names in its code."""

from __future__ import annotations

import collections
import gc
import logging
import sys
import threading
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from disttest._platform import frames
from disttest._platform.code_names import names_in
from disttest._platform.ownership import Owner, owner_of
from disttest._platform.stand_ins import StandIn

_MOST_OBJECTS = 30_000
_PLAIN_VALUES = frozenset({str, bytes, int, float, bool, complex, type(None), CodeType})
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_WAYS_TO_TORCH = frozenset({"torch", "disttest", "backward"})
# These run code that cannot be followed. Libraries are full of them, to load their own plugins, so
# they count only in the user's code and in the functions that the thread is inside.
_OPEN_ENDS = frozenset(
    {"eval", "exec", "import_module", "__import__", "pickle", "cloudpickle", "dill"}
)


class Reach:
    """All that one thread can get to. It errs on the side of too much."""

    def __init__(self, innermost: FrameType) -> None:
        self.has_torch = False
        """Whether that takes in torch, or is too much to tell."""
        self._seen: dict[int, object] = {}
        self._pending: collections.deque[object] = collections.deque()
        self._names: set[str] = set()
        self._modules: list[dict[str, Any]] = []
        for frame in reversed(list(frames.outward(innermost))):
            self._pending.extend(list(frame.f_locals.values()))
            self._follow_code(frame.f_code, frame.f_globals, is_running=True)

    def has(self, thing: object) -> bool:
        return id(thing) in self._seen or any(each is thing for each in self._walk())

    def may_communicate(self) -> bool:
        return self.has_torch or any(self.has_torch for _ in self._walk()) or self.has_torch

    def _walk(self) -> Iterator[object]:
        """Goes on from where the last walk stopped, nearest things first."""
        while self._pending and len(self._seen) < _MOST_OBJECTS:
            thing = self._pending.popleft()
            if type(thing) not in _PLAIN_VALUES and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                self._follow(thing)
                yield thing
        self.has_torch |= bool(self._pending)

    def _follow(self, thing: Any) -> None:
        kind = type(thing)  # Not isinstance, which would run a proxy's code.
        if kind in _PLAIN_TENSORS or kind is StandIn or issubclass(kind, logging.Logger):
            return
        if issubclass(kind, ModuleType):
            self._follow_module(vars(thing))
        elif kind is FunctionType:
            if thing.__code__.co_filename != threading.__file__:  # Its hooks lead everywhere.
                self._pending += (thing.__closure__, thing.__defaults__, thing.__kwdefaults__)
                self._follow_code(thing.__code__, thing.__globals__)
        elif kind is BuiltinFunctionType:
            self.has_torch |= _package(thing.__module__) == "torch"
            self._pending.append(thing.__self__)
        elif issubclass(kind, type):
            self._follow_class(thing)
        elif kind is FrameType:
            self._pending.extend(list(thing.f_locals.values()))
        else:
            self._pending += (kind, *gc.get_referents(thing))
            if issubclass(kind, weakref.ref):
                self._pending.append(weakref.ref.__call__(thing))

    def _follow_class(self, kind: type) -> None:
        for base in kind.__mro__:
            package = _package(vars(base).get("__module__", base.__module__))
            self.has_torch |= package == "torch"
            if package != "torch" and package not in sys.stdlib_module_names:
                self._pending.extend(list(vars(base).values()))

    def _follow_module(self, names: dict[str, Any]) -> None:
        package = _package(names.get("__name__"))
        self.has_torch |= package in _WAYS_TO_TORCH
        if package not in _WAYS_TO_TORCH and package not in sys.stdlib_module_names:
            self._modules.append(names)
            self._pending.extend(names[name] for name in self._names & names.keys())

    def _follow_code(
        self, code: CodeType, global_names: dict[str, Any], is_running: bool = False
    ) -> None:
        """Python's own code gets to torch only by what it is given, so its names are skipped."""
        owner = owner_of(code.co_filename)
        package = _package(global_names.get("__name__"))
        if owner is Owner.TORCH or package == "disttest":
            self.has_torch = True
        elif package not in sys.stdlib_module_names:
            names = set(names_in(code, with_strings=True))
            is_close = is_running or owner is Owner.USER
            suspect = _WAYS_TO_TORCH | _OPEN_ENDS if is_close else _WAYS_TO_TORCH
            self.has_torch |= not suspect.isdisjoint(map(_package, names_in(code)))
            for space in (global_names, sys.modules):
                self._pending.extend(space[name] for name in names if name in space)
            new, self._names = names - self._names, self._names | names
            self._pending.extend(each[name] for each in self._modules for name in new & each.keys())


def _package(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""
