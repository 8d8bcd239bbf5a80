"""Foresees the slow imports that torch makes on first use, so that the zygote can make them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pytest

from disttest._platform import frames

_LAZY_MODULES = ("torch._dynamo",)
# Code that uses any of these names makes torch import the modules above.
_TRIGGERS = frozenset(
    {
        "DistributedDataParallel",
        "FullyShardedDataParallel",
        "fully_shard",
        "DTensor",
        "distribute_tensor",
        "DTensorTestBase",
        "optim",
        "SGD",
        "Adam",
        "AdamW",
        "torch.compile",
    }
)


def lazy_imports(items: Iterable[pytest.Item]) -> tuple[str, ...]:
    """A guess from the names that the tests' code can reach. A wrong one only costs time."""
    seen: set[int] = set()
    for item in items:
        definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
        fixtures = [each.func for group in definitions.values() for each in group]
        case = getattr(item, "cls", None)
        pending = [getattr(item, "obj", None), getattr(case, "setUp", None), *fixtures]
        while pending:
            function = getattr(pending[-1], "__func__", pending[-1])
            pending.pop()
            if id(function) in seen:
                continue
            seen.add(id(function))
            for name, value in _references(function, case):
                if name in _TRIGGERS:
                    return _LAZY_MODULES
                pending.append(value)
    return ()


def _references(thing: object, case: type | None) -> Iterator[tuple[str, object]]:
    if isinstance(thing, type):
        yield thing.__name__, None
        if _is_users(sys.modules.get(thing.__module__)):
            yield from (("", member) for member in vars(thing).values())
    elif isinstance(thing, FunctionType):
        yield thing.__name__, getattr(thing, "__wrapped__", None)
        if frames.is_user(thing.__code__.co_filename):
            names = set(_names(thing.__code__))
            values = [thing.__globals__.get(name) for name in names]
            modules = [value for value in values if _is_users(value)]
            if "compile" in names and "torch" in names:
                yield "torch.compile", None
            yield from zip(names, values, strict=True)
            for owner in filter(None, [case, *modules]):
                yield from (("", inspect.getattr_static(owner, name, None)) for name in names)


def _is_users(module: object) -> bool:
    return type(module) is ModuleType and frames.is_user(vars(module).get("__file__") or "<")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class ImportRelay:
    """On sys.meta_path, has the zygote import each part of torch while the controller does."""

    def __init__(self, tell: Callable[[list[str]], None]) -> None:
        self._tell = tell
        self._outermost = ""

    def find_spec(self, name: str, *_: Any) -> None:
        spec = getattr(sys.modules.get(self._outermost), "__spec__", None)
        if name.startswith("torch.") and not getattr(spec, "_initializing", False):
            self._outermost = name
            self._tell([name])
