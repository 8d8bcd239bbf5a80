"""Lists the names that a test's code can reach, without running it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType

import pytest

from disttest._platform import ownership, pytest_private
from disttest._platform.code_names import names_in

TORCH_COMPILE = "torch.compile"


def of_test(item: pytest.Item, seen: set[int]) -> Iterator[str]:
    """Roughly in order of use. Only the user's code is entered, and none that is `seen`."""
    definitions = pytest_private.fixture_definitions(item)
    fixtures = [each.func for group in definitions.values() for each in group]
    case = getattr(item, "cls", None)
    set_up = [getattr(case, name, None) for name in ("setUpClass", "setUp")]
    pending = [("", each) for each in reversed([*fixtures, *set_up, getattr(item, "obj", None)])]
    while pending:
        name, thing = pending.pop()
        yield name
        function = getattr(thing, "__func__", thing) if _is_method(thing) else thing
        if id(function) not in seen:
            seen.add(id(function))
            pending.extend(reversed(list(_references(function, case))))


def _is_method(thing: object) -> bool:
    return inspect.ismethod(thing) or isinstance(thing, classmethod | staticmethod)


def _references(thing: object, case: type | None) -> Iterator[tuple[str, object]]:
    if isinstance(thing, type):
        yield thing.__name__, None
        if _is_users(sys.modules.get(thing.__module__)):
            yield from (("", member) for member in vars(thing).values())
    elif isinstance(thing, FunctionType):
        yield thing.__name__, getattr(thing, "__wrapped__", None)
        if ownership.is_user(thing.__code__.co_filename):
            names = dict.fromkeys(names_in(thing.__code__))
            modules = [value for name in names if _is_users(value := thing.__globals__.get(name))]
            if "compile" in names and "torch" in names:
                yield TORCH_COMPILE, None
            for name in names:
                yield name, thing.__globals__.get(name)
                for owner in filter(None, [case, *modules]):
                    yield "", inspect.getattr_static(owner, name, None)


def _is_users(module: object) -> bool:
    return type(module) is ModuleType and ownership.is_user(vars(module).get("__file__") or "<")
