"""The environment variables that matter to an import."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

OF_ONE_RANK = frozenset({"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "SLURM_PROCID"})
_OF_TORCHRUN = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
# pytest, coverage, torch and disttest set or remove these as they go.
_OF_HARNESS = re.compile(
    r"(PYTEST|COV_CORE|COVERAGE|PYTORCH_NVML)_.*|TORCHINDUCTOR_CACHE_DIR|TMPDIR"
)


def is_torchruns(name: str) -> bool:
    """Whether torchrun, and so disttest, sets it for each rank."""
    return _OF_TORCHRUN.fullmatch(name) is not None


def without_harness(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _OF_HARNESS.fullmatch(name)}


def changes(before: Mapping[str, str | None], after: Mapping[str, str]) -> dict[str, str | None]:
    """None stands for a variable that has been removed."""
    names = {*before, *after}
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def apply(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def reads_reported(tell: Callable[[str], None]) -> Iterator[None]:
    """For work that is done once for many ranks, and so must not ask which rank it is for."""
    kind: Any = type(os.environ)
    get = kind.__getitem__

    def get_and_tell(self: object, key: Any) -> object:
        tell(os.fsdecode(key))
        return get(self, key)

    kind.__getitem__ = get_and_tell  # Every other way to read a variable goes through it.
    try:
        yield
    finally:
        kind.__getitem__ = get
