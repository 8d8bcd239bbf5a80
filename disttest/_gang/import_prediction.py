"""Foresees the slow imports that ranks will make, so that the zygote can make them first."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType

import pytest

from disttest._platform import ownership, reachable_names
from disttest._platform.imports import lookup
from disttest._protocol.imports import LibraryImport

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
        reachable_names.TORCH_COMPILE,
    }
)


def lazy_imports(items: Iterable[pytest.Item]) -> tuple[str, ...]:
    """A guess from the names that the tests' code can reach. A wrong one only costs time."""
    seen: set[int] = set()
    names = (name for item in items for name in reachable_names.of_test(item, seen))
    return _LAZY_MODULES if any(name in _TRIGGERS for name in names) else ()


def libraries_in(items: Iterable[pytest.Item]) -> list[LibraryImport]:
    """Those that the tests' files have imported from, where no ImportRelay has seen it happen."""
    modules = filter(None, {getattr(item, "module", None): None for item in items})
    names: dict[str, None] = {}
    for module in modules:
        for value in list(vars(module).values()):
            if issubclass(type(value), ModuleType):
                names[object.__getattribute__(value, "__name__")] = None
            elif issubclass(type(value), type | FunctionType):
                names[str(value.__module__)] = None
    files = {name: lookup.file_of(sys.modules.get(name)) for name in names}
    return [
        LibraryImport(name)
        for name, file in files.items()
        if file and ownership.owner_of(file) is ownership.Owner.LIBRARY
    ]
