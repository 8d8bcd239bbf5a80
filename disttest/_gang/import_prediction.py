"""Foresees the slow imports that ranks will make, so that the zygote can make them first."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import pytest

from disttest._platform import reachable_names
from disttest._platform.imports import lookup
from disttest._protocol.imports import LibraryImport

# These bring in absl, which no holder keeps. Ranks need them if the controller did.
_OWN_MODULES = ("disttest._testing.case", "disttest._testing.dist_case")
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
    torchs = _LAZY_MODULES if any(name in _TRIGGERS for name in names) else ()
    return (*torchs, *(name for name in _OWN_MODULES if name in sys.modules))


def libraries_in(items: Iterable[pytest.Item]) -> list[LibraryImport]:
    """Those that the tests' files have imported from, where no ImportRelay has seen it happen."""
    modules = filter(None, {getattr(item, "module", None): None for item in items})
    names = lookup.imported_from(modules)
    return [LibraryImport(name) for name in names if lookup.is_loaded_library(name)]
