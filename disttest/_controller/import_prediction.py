"""Foresees the slow imports that torch makes on first use, so that the zygote can make them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from disttest._controller import reachable_names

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


class ImportRelay:
    """A finder that has the zygote import each part of torch while the controller does."""

    def __init__(self, tell: Callable[[list[str]], None]) -> None:
        self._tell = tell
        self._outermost = ""

    def find_spec(self, name: str, *_: Any) -> None:
        spec = getattr(sys.modules.get(self._outermost), "__spec__", None)
        if name.startswith("torch.") and not getattr(spec, "_initializing", False):
            self._outermost = name
            self._tell([name])
