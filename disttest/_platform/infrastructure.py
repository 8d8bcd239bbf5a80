"""Faults of the machine, which are no test's and end the run with one line."""

from __future__ import annotations

import errno
import importlib.util
import os
import resource
from pathlib import Path

# Python, torch and pytest take about this many descriptors before any rank exists.
LEAST_OPEN_FILES = 64
_FILES_FOR_EACH_RANK = 5
_LEAST_ROOM = 64 * 1024


class InfrastructureFailure(Exception):
    """A fault of the machine. Its text names the cause and the remedy."""

    def __init__(self, description: str, component: str = "launcher") -> None:
        super().__init__(description)
        self.component = component

    @classmethod
    def of(cls, error: OSError, doing: str) -> InfrastructureFailure:
        remedy = {
            errno.EMFILE: "Raise the limit with ulimit -n",
            errno.ENOSPC: "Free some space, or set TMPDIR to another folder",
            errno.EDQUOT: "Free some space, or set TMPDIR to another folder",
            errno.ENOENT: "Check that TMPDIR names a writable folder that is not full",
            errno.EAGAIN: "Raise the limit on processes with ulimit -u, or use fewer ranks",
            errno.ENOMEM: "Free some memory, or use fewer ranks",
        }.get(error.errno or 0)
        return cls(f"cannot {doing}: {error.strerror or error}" + (f". {remedy}" if remedy else ""))


def require_package(module: str, distribution: str) -> None:
    """Refuses to go on without a package that is imported only later. Bazel installs none."""
    if importlib.util.find_spec(module) is None:
        raise InfrastructureFailure(
            f"disttest needs the package {distribution}. Install it; under Bazel, add it to the "
            "library that you give as `packages`"
        )


def allow_many_files() -> None:
    """Each rank takes sockets in the controller, and one for each peer in each of its groups."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := 16384 if hard < 0 else min(hard, 16384)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def require_open_files(ranks: int) -> None:
    allow_many_files()
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < (needed := max(LEAST_OPEN_FILES, 32 + _FILES_FOR_EACH_RANK * ranks)):
        raise InfrastructureFailure(
            f"the limit on open files is {limit}, and this run needs at least {needed}. "
            "Raise it with ulimit -n"
        )


def full_folder_note(folder: Path) -> str | None:
    try:
        usage = os.statvfs(folder)
    except OSError:
        return None
    blocks = usage.f_bfree if os.geteuid() == 0 else usage.f_bavail
    # Some file systems give no figures at all.
    lacks_room = usage.f_blocks and blocks * usage.f_frsize < _LEAST_ROOM
    if not (lacks_room or (usage.f_files and not usage.f_ffree)):
        return None
    return (
        f"the disk of the temporary folder {folder} is full. Free some space, or set TMPDIR to "
        "another folder"
    )


def require_room(folder: Path) -> None:
    if note := full_folder_note(folder):
        raise InfrastructureFailure(note)
