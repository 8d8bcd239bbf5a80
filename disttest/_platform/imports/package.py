"""A library that was imported before a fork: what its import depended on, and what it did."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from types import FunctionType
from typing import NamedTuple

from disttest._config.bazel import LAUNCHER_ONLY_VARIABLES
from disttest._platform import ownership
from disttest._platform.imports.refusals import Refusals

_RANK_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
# pytest, torch and disttest set or remove these as they go.
_HARNESS_VARIABLE = re.compile(r"(PYTEST|COV_CORE|PYTORCH_NVML)_.*|TORCHINDUCTOR_CACHE_DIR|TMPDIR")
# Where tests patch torch to steer a library's import.
_OFTEN_PATCHED = ("torch", "torch.cuda", "torch.distributed", "torch.nn.functional")


def is_rank_variable(name: str) -> bool:
    """Whether torchrun, and so disttest, sets it for each rank."""
    return _RANK_VARIABLE.fullmatch(name) is not None


def variable_names(names: Iterable[str], prefix: str) -> frozenset[str]:
    """Those that a library may be looking for when it goes through all variables."""
    others = (
        name for name in names if name.startswith(prefix) and not _HARNESS_VARIABLE.fullmatch(name)
    )
    return frozenset(name for name in others if not is_rank_variable(name)).difference(
        LAUNCHER_ONLY_VARIABLES
    )


class Read(NamedTuple):
    """The value that a variable had when an import read it."""

    name: str
    value: str | None
    turn: int


@dataclasses.dataclass(eq=False)
class Package:
    """The record of one top-level package."""

    name: str
    refusals: Refusals
    """Those of the process that has imported it."""
    turn: int
    """Which of that process's imports loaded it first. Later ones may have added to it."""
    can_hide: bool
    """False if it must stay in sys.modules, because torch or the harness uses it."""
    reads: set[Read] = dataclasses.field(default_factory=set)
    listed: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    """By prefix, the names that it saw when it went through all variables."""
    needs: set[str] = dataclasses.field(default_factory=set)
    """The packages that it imported, or tried to."""
    missing: set[str] = dataclasses.field(default_factory=set)
    """Those of them that were not to be found."""
    writes: dict[str, str | None] = dataclasses.field(default_factory=dict)
    exit_handlers: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    warned: list[warnings.WarningMessage] = dataclasses.field(default_factory=list)

    def changed_variable(self, companions: Collection[Package], after: int = -1) -> str | None:
        """One that it read in a later turn than `after`, and that has another value here."""
        for name, value, turn in self.reads:
            if turn <= after or os.environ.get(name) == value:
                continue
            if not any(name in each.writes and each.writes[name] == value for each in companions):
                return name
        for prefix, names in self.listed.items() if self.turn > after else ():
            differing = names ^ variable_names(os.environ, prefix)
            if differing := differing.difference(*(each.writes for each in companions)):
                return min(differing)
        return None


def patched_by_the_user() -> str | None:
    """A function of torch's in whose place the user's code has put a mock, or its own."""
    mock = getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())
    for module in _OFTEN_PATCHED:
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            is_own = type(value) is FunctionType and ownership.is_user(value.__code__.co_filename)
            if is_own or issubclass(type(value), mock):
                return f"{module}.{name}"
    return None
